"""Translates a PTX module to C++, and builds a shared library: `ptx2cpp.py MODULE.ptx OUT.so`.

driver.cpp runs this for each module that is not yet in its cache, with only the standard library on
the path. This file handles declarations and functions, and instructions.py each instruction.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from instructions import Instruction, Unsupported, mangle

COMPILE = [
    "g++", "-O1", "-w", "-pipe", "-fPIC", "-fwrapv", "-fno-exceptions", "-fno-strict-aliasing",
    "-ffp-contract=off", "-frounding-math",
]  # fmt: skip
NAME = r"[\w$%]+"
DECLARATION = re.compile(
    rf"\.(reg|param|local|shared|global|const)\b((?:\s*\.\w+(?:\s+\d+)?)*)\s*({NAME}.*)", re.S
)


def only_line_breaks(match: re.Match[str]) -> str:
    """What replaces dropped text, so that the lines after it keep their numbers."""
    return "\n" * match.group().count("\n")


def statements(ptx: str) -> Iterator[tuple[int, str]]:
    """Yield (line, text) for each statement, label, scope brace and function header."""
    ptx = re.sub(r"//[^\n]*|/\*.*?\*/", only_line_breaks, ptx, flags=re.S)
    ptx = re.sub(r"^\s*\.section[^{]*\{.*?\}", only_line_breaks, ptx, flags=re.S | re.M)
    ptx = re.sub(r"^[ \t]*\.(version|target|address_size|file|loc)\b[^\n]*", "", ptx, flags=re.M)
    pattern = re.compile(
        rf"\s*([{{}}]|{NAME}:(?!:)(?!\s*\.branchtargets)"
        r"|(?:\.\w+\s+)*?\.(?:entry|func)\b[^{;]*(?=\{)|[^;]*;)"
    )
    position, line = 0, 1
    while match := pattern.match(ptx, position):
        line += ptx.count("\n", position, match.start(1))
        yield line, " ".join(match.group(1).rstrip(";").split())
        line += match.group(1).count("\n")
        position = match.end()


@dataclass
class Variable:
    """A declared array or parameter: `count` elements of `element_bytes` each."""

    space: str
    name: str
    element_bytes: int
    align: int
    count: int
    initial: list[str]

    @property
    def size(self) -> int:
        return self.element_bytes * self.count

    @classmethod
    def parse(cls, text: str) -> Variable:
        space, attributes, rest = DECLARATION.search(text).groups()
        element_bytes = int(re.search(r"\.[busf](\d+)", attributes).group(1)) // 8
        align = re.search(r"\.align (\d+)", attributes.split(".ptr")[0])
        target, _, initial = rest.partition("=")
        count = 1
        for extent in re.findall(r"\[(\d*)\]", target):
            count *= int(extent or 0)
        values = [v.strip() for v in initial.strip(" {}").split(",") if v.strip()]
        name = re.match(NAME, target).group()
        return cls(
            space,
            name,
            element_bytes,
            int(align.group(1)) if align else element_bytes,
            count,
            values,
        )

    def definition(self) -> str:
        return f"alignas({max(self.align, 16)}) u8 {mangle(self.name)}[{max(self.size, 1)}];"


@dataclass
class Function:
    """A kernel or a device function, with its statements and their line numbers."""

    header: str
    body: list[tuple[int, str]] = field(default_factory=list)
    shared: list[Variable] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.is_kernel = ".entry" in self.header
        results, self.name, params = re.search(
            rf"\.(?:entry|func)\s*(?:\(([^)]*)\))?\s*({NAME})\s*(?:\(([^)]*)\))?", self.header
        ).groups()
        declared = f"{results or ''},{params or ''}".split(",")
        self.params = [Variable.parse(p) for p in declared if p.strip()]

    def signature(self) -> str:
        params = (
            ["u8* params"] if self.is_kernel else [f"u8* {mangle(p.name)}" for p in self.params]
        )
        return f"static void {mangle(self.name)}({', '.join(['Thread* t', *params])})"

    def param_offsets(self) -> list[int]:
        """Each parameter's offset, then the total size."""
        offsets, end = [], 0
        for param in self.params:
            offsets.append(-(-end // param.align) * param.align)
            end = offsets[-1] + param.size
        return [*offsets, end]

    def max_threads(self) -> int:
        match = re.search(r"\.(?:maxntid|reqntid) ([\d, ]+)", self.header)
        threads = 1
        for extent in match.group(1).split(",") if match else ["1024"]:
            threads *= int(extent)
        return threads


class Module:
    """The functions and variables of a PTX file, and the C++ that they become."""

    def __init__(self, ptx: str) -> None:
        self.functions: list[Function] = []
        self.variables: list[Variable] = []
        depth = 0
        for line, text in statements(ptx):
            depth += (text == "{") - (text == "}")
            if depth and text.startswith(".shared") and self.functions[-1].is_kernel:
                self.functions[-1].shared.append(Variable.parse(text))
            elif re.match(r"(\.\w+ )*?\.(shared|global|const) ", text):
                self.variables.append(Variable.parse(text))
            elif depth or text == "}":
                self.functions[-1].body.append((line, text))
            elif re.search(r"\.(entry|func)\b", text):
                self.functions.append(Function(text))
        self.functions = [f for f in self.functions if f.body]
        self.symbols = {v.name: f"(u64){mangle(v.name)}" for v in self.variables}
        self.shared_bytes = place_shared(
            [v for v in self.variables if v.space == "shared"], 0, self.symbols
        )

    def function(self, function: Function) -> Iterator[str]:
        """The lines of C++ that define one function."""
        symbols = dict(self.symbols)
        place_shared(function.shared, self.shared_bytes, symbols)
        symbols.update({p.name: f"(u64){mangle(p.name)}" for p in function.params})
        yield function.signature() + " { u64 sink, carry; u32 present;"
        if function.is_kernel:
            *offsets, _ = function.param_offsets()
            for param, offset in zip(function.params, offsets, strict=True):
                yield f"u8* {mangle(param.name)} = params + {offset};"
        products = fusable_products(function)
        yield "".join(f"u64 {mangle(r)}_a, {mangle(r)}_b;" for r in products)
        tables: dict[str, list[str]] = {}
        for _, text in function.body:
            if ".branchtargets" in text:
                name, targets = re.split(r"\s*:\s*\.branchtargets", text)
                tables[name] = targets.replace(",", " ").split()
        # Instructions are counted a straight run at a time, at the label or jump that ends it.
        uncounted = used_bytes = 0
        for line, text in function.body:
            if text in ("{", "}"):
                yield text
            elif text.endswith(":"):
                yield f"t->instructions += {uncounted}; {mangle(text[:-1])}:;"
                uncounted = 0
            elif text.startswith(".reg"):
                for name in DECLARATION.match(text).group(3).split(","):
                    stem, _, count = name.strip().rstrip(">").partition("<")
                    names = [f"{stem}{i}" for i in range(int(count))] if count else [stem]
                    yield f"u64 {', '.join(map(mangle, names))};"
            elif text.startswith((".param", ".local")):
                variable = Variable.parse(text)
                symbols[variable.name] = f"(u64){mangle(variable.name)}"
                yield variable.definition()
            elif mask := re.match(r'\.pragma "used_bytes_mask (\w+)"', text):
                used_bytes = int(mask.group(1), 0).bit_length()
            elif text and not text.startswith(".") and ".branchtargets" not in text:
                instruction = Instruction(text, line, symbols, products, tables)
                instruction.used_bytes, used_bytes = used_bytes, 0
                uncounted += not text.startswith(("ld.param", "cvta", "mov"))
                if instruction.op in ("bra", "brx", "ret", "exit"):
                    yield f"t->instructions += {uncounted};"
                    uncounted = 0
                try:
                    code = instruction.translate()
                except Unsupported:
                    code = f'sg_fault({line}, "the emulator lacks `{instruction.opcode}`");'
                yield f"{instruction.guard}{{ {code} }}"
        yield "}"

    def source(self, path: Path, resources: dict[str, tuple[int, int, int]]) -> Iterator[str]:
        """The lines of the C++ file. Its `sg_module` lists kernels and variables for the driver."""
        yield '#include "machine.h"'
        stored = [v for v in self.variables if v.space != "shared"]
        yield "namespace {" + "".join(v.definition() for v in stored) + "}"
        yield from (f.signature() + ";" for f in self.functions)
        for function in self.functions:
            yield from self.function(function)
        kernels = []
        for k in (f for f in self.functions if f.is_kernel):
            name, offsets = mangle(k.name), k.param_offsets()
            yield f"static const int {name}_at[] = {{{', '.join(map(str, offsets))}}};"
            sizes = "".join(f"{p.size}," for p in k.params)
            yield f"static const int {name}_size[] = {{{sizes} 0}};"
            registers, shared, local = resources[k.name]
            shared_end = place_shared(k.shared, self.shared_bytes, {})
            kernels.append(
                f'{{"{k.name}", {name}, {len(k.params)}, {name}_at, {name}_size, {offsets[-1]}, '
                f"{shared}, {registers}, {local}, {k.max_threads()}, {shared_end}}},"
            )
        yield f"static const KernelInfo kernels[] = {{{''.join(kernels)} {{}}}};"
        listed = "".join(f'{{"{v.name}", {mangle(v.name)}, {v.size}}},' for v in stored)
        yield f"static const VariableInfo variables[] = {{{listed} {{}}}};"
        yield 'extern "C" ModuleInfo sg_module() {'
        constants = Instruction("mov.u64", 0, self.symbols, set(), {})
        for v in stored:
            kind = f"u{8 * v.element_bytes}"
            if v.initial and all(re.fullmatch(r"-?\d+", value) for value in v.initial):
                values = ",".join(f"({kind}){value}ull" for value in v.initial)
                copy = f"memcpy({mangle(v.name)}, v, sizeof v);"
                yield f"{{ static const {kind} v[] = {{{values}}}; {copy} }}"
                continue
            for i, value in enumerate(v.initial):
                value = constants.raw(re.sub(r"generic\((.*?)\)", r"\1", value))
                yield f"poke<{kind}>({mangle(v.name)} + {i * v.element_bytes}, {value});"
        yield f'return {{"{path}", kernels, variables}}; }}'


def place_shared(variables: list[Variable], end: int, symbols: dict[str, str]) -> int:
    """Give each variable an address from byte `end` on, and return the new end."""
    for variable in variables:
        start = -(-end // variable.align) * variable.align
        offset = start if variable.size else "t->dynamic_offset"  # no size: dynamic shared memory
        symbols[variable.name] = f"(u64)(SHARED_START + {offset})"
        end = start + variable.size
    return end


def fusable_products(function: Function) -> set[str]:
    """Registers written once, by a float multiply that ptxas is free to fuse into a later add."""
    writes: Counter[str] = Counter()
    products = set()
    for _, text in function.body:
        if match := re.match(r"(?:@\S+ )?([a-z][\w.:]*) (\{.*?\}|[^,[]+),", text):
            writes.update(re.findall(NAME, match.group(2)))
            if re.fullmatch(r"mul(\.ftz)?\.f(32|64)", match.group(1)) and match.group(2)[0] == "%":
                products.add(match.group(2))
    return {register for register in products if writes[register] == 1}


def assemble(ptx: str, scratch: Path) -> dict[str, tuple[int, int, int]]:
    """Run the real ptxas; return each kernel's registers, static shared bytes and stack bytes."""
    target = re.search(r"\.target (\w+)", ptx).group(1)
    # NVRTC and NVVM may be newer than the toolkit's ptxas, which would refuse their PTX version.
    scratch.write_text(re.sub(r"\.version \S+", ".version 9.0", ptx, count=1))
    command = ["ptxas", "-v", f"-arch={target}", str(scratch), "-o", os.devnull]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"softgpu: ptxas refused the module:\n{result.stderr}")
    resources = {}
    for report in result.stderr.split("Compiling entry function '")[1:]:
        found = [
            re.search(p, report)
            for p in (r"Used (\d+) reg", r"(\d+) bytes smem", r"(\d+) bytes stack")
        ]
        resources[report.split("'")[0]] = tuple(int(m.group(1)) if m else 0 for m in found)
    return resources


def main(ptx_path: Path, out: Path) -> None:
    ptx = ptx_path.read_text()
    # Processes may build the same module at once, so each renames a finished file into place.
    cpp, built = (out.with_suffix(f".{os.getpid()}.{ending}") for ending in ("cpp", "tmp"))
    resources = assemble(ptx, built)
    cpp.write_text("\n".join(Module(ptx).source(ptx_path, resources)))
    home, header = Path(__file__).parent, out.with_name("machine.h.gch")
    if not header.exists():
        subprocess.run([*COMPILE, "-x", "c++-header", home / "machine.h", "-o", built], check=True)
        built.rename(header)
    link = ["-shared", "-nodefaultlibs", "-lm", "-lgcc", "-o", built]
    subprocess.run([*COMPILE, f"-I{out.parent}", f"-I{home}", cpp, *link], check=True)
    cpp.unlink()
    built.rename(out)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
