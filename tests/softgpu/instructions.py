"""Translates one PTX instruction to C++ statements that call the helpers in machine.h.

The method `op_NAME` of `Instruction` translates the opcode NAME. Every PTX register is a C++ `u64`,
which an instruction reads and writes as the type that its opcode names.
"""

from __future__ import annotations

import re

INSTRUCTION = re.compile(r"(?:@(!?)(\S+) )?([\w.:]+)(.*)")
TYPE = re.compile(r"[busf](8|16|32|64)|pred")
ROUNDING = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
TO_INTEGRAL = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
COMPARISONS = {
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
    "lo": "<", "ls": "<=", "hi": ">", "hs": ">=",
}  # fmt: skip
BITWISE = {"and": "&", "or": "|", "xor": "^"}
UNARY_MATH = {
    "sqrt": "sqrt({})", "rsqrt": "1 / sqrt({})", "rcp": "1 / {}", "ex2": "exp2({})",
    "lg2": "log2({})", "sin": "sin({})", "cos": "cos({})", "tanh": "tanh({})",
}  # fmt: skip
# How an atomic or a reduction combines the value so far, x, with its operand, y.
COMBINE = {
    "add": "x + y",
    "min": "x < y ? x : y",
    "max": "x > y ? x : y",
    "and": "x & y",
    "or": "x | y",
    "xor": "x ^ y",
    "exch": "y",
    "inc": "x >= y ? 0 : x + 1",
    "dec": "x == 0 || x > y ? y : x - 1",
}
# `t` is the running thread. Its clocks tick once for each instruction.
SPECIAL_REGISTERS = {
    "%laneid": "t->lane",
    "%warpid": "t->warp",
    "WARP_SZ": "32",
    "%smid": "0",
    "%dynamic_smem_size": "t->dynamic_shared",
    "%clock": "t->instructions",
    "%clock64": "t->instructions",
    "%globaltimer": "t->instructions",
    "%lanemask_eq": "(1u << t->lane)",
    "%lanemask_lt": "((1u << t->lane) - 1)",
    "%lanemask_le": "((2u << t->lane) - 1)",
    "%lanemask_gt": "~((2u << t->lane) - 1)",
    "%lanemask_ge": "~((1u << t->lane) - 1)",
}


class Unsupported(Exception):
    """The instruction has no translation. A thread faults only if it reaches it."""


def mangle(name: str) -> str:
    """A C++ identifier for a PTX register, variable, label or function."""
    return "v_" + name.replace("%", "P").replace("$", "D")


def ctype(ptx_type: str) -> str:
    return "bool" if ptx_type == "pred" else ptx_type.replace("b", "u")


class Instruction:
    """One instruction, parsed: `@predicate op.modifier.type arg, arg`.

    `line` is its line in the PTX file, which faults report. `symbols` gives each variable's address
    in C++, `products` names the registers that hold a fusable product, and `tables` lists the
    labels of each table of indirect branches.
    """

    # The compiler may widen a load past the data that it needs. If so, only this many of its bytes
    # are checked.
    used_bytes = 0

    def __init__(
        self,
        text: str,
        line: int,
        symbols: dict[str, str],
        products: set[str],
        tables: dict[str, list[str]],
    ) -> None:
        self.line, self.symbols, self.products, self.tables = line, symbols, products, tables
        negated, predicate, self.opcode, self.rest = INSTRUCTION.match(text).groups()
        self.guard = f"if ({negated}{mangle(predicate)}) " if predicate else ""
        self.op, *suffixes = self.opcode.split(".")
        self.modifiers = [suffix.split("::")[0] for suffix in suffixes]
        self.types = [ctype(m) for m in self.modifiers if TYPE.fullmatch(m)]
        self.type = self.types[-1] if self.types else ""
        self.is_float = self.type.startswith("f")
        self.width = int(self.type[1:]) if self.type[1:].isdigit() else 0
        self.args = [
            a.replace(" ", "") for a in re.findall(r"\s*(\{[^}]*\}|[^,]+)", self.rest) if a.strip()
        ]

    def translate(self) -> str:
        """The C++ statements, without the guard of the instruction's predicate."""
        if any(re.fullmatch(r"b?f16x2|bf16|e\dm\d.*|b128|tf32|cluster", m) for m in self.modifiers):
            raise Unsupported
        if self.op in UNARY_MATH:
            return self.float_result(
                UNARY_MATH[self.op].format("(f32)" * (self.type == "f16") + self.get(1))
            )
        if self.op in BITWISE:
            return self.set(f"{self.get(1)} {BITWISE[self.op]} {self.get(2)}")
        if self.op in ("membar", "fence"):
            return "sg_fence();"
        if self.op in ("prefetch", "prefetchu"):
            return ""
        if not hasattr(self, f"op_{self.op}"):
            raise Unsupported
        return getattr(self, f"op_{self.op}")()

    # Operands

    def raw(self, operand: str) -> str:
        """The operand's 64 raw bits."""
        if operand == "_":
            return "sink"
        if operand.startswith("!"):
            return f"(u64)!{self.raw(operand[1:])}"
        if re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,16}", operand):
            return f"0x{operand[2:]}ull"
        if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|\d+)U?", operand):
            return operand.rstrip("U") + "ull"
        if "+" in operand:
            return "(" + " + ".join(map(self.raw, operand.split("+"))) + ")"
        if re.fullmatch(r"%n?(tid|ctaid)\.[xyz]", operand):
            return f"(u64)t->{operand[1:]}"
        if operand in SPECIAL_REGISTERS:
            return f"(u64){SPECIAL_REGISTERS[operand]}"
        return self.symbols.get(operand) or mangle(operand)

    def read(self, raw: str, kind: str) -> str:
        """Raw bits as a value of the C++ type `kind`."""
        value = f"({raw} != 0)" if kind == "bool" else f"as<{kind}>({raw})"
        if kind == "f32" and "ftz" in self.modifiers:
            value = f"ftz({value})"
        return f"unfolded({value})" if self.modifier_among(ROUNDING) else value

    def get(self, index: int, kind: str = "") -> str:
        """The operand at `index`, as the type `kind` or else the instruction's own."""
        return self.read(self.raw(self.args[index]), kind or self.type)

    def set(self, value: str, kind: str = "") -> str:
        """A statement that writes `value` to the destination, which is the first operand."""
        return f"{self.raw(self.args[0].split('|')[0])} = bits(({kind or self.type})({value}));"

    def second_result(self) -> str:
        """The `q` of a destination `p|q`, or a sink if there is none."""
        return self.raw(self.args[0].partition("|")[2] or "_")

    def modifier_among(self, options) -> str:
        return next((m for m in self.modifiers if m in options), "")

    def elements(self, index: int) -> list[str]:
        """The raw bits of each element of a vector operand `{a, b}`."""
        return [self.raw(e) for e in self.args[index].strip("{}").split(",")]

    def float_result(self, value: str, kind: str = "") -> str:
        """As `set`, after the instruction's rounding, flushing to zero and saturation."""
        kind = kind or self.type
        if mode := self.modifier_among(ROUNDING):
            value = f"ROUNDED({ROUNDING[mode]}, {kind}, ({value}))"
        if kind == "f32" and "ftz" in self.modifiers:
            value = f"ftz({value})"
        if kind == "f32" and self.op != "cvt":
            value = f"canonical({value})"
        return self.set(f"saturate({value})" if "sat" in self.modifiers else value, kind)

    def fma(self, a: str, b: str, c: str) -> str:
        return self.float_result(
            f"__builtin_{'fmaf' if self.type == 'f32' else 'fma'}({a}, {b}, {c})"
        )

    # Arithmetic

    def with_carry(self, a: str, sign: str, b: str) -> str:
        unsigned = f"(u128)(u{self.width})"
        carry_in = f" {sign} carry" if self.op.endswith("c") else ""
        carry_out = f"carry = wide >> {self.width} & 1;" if "cc" in self.modifiers else ""
        wide = f"{unsigned}({a}) {sign} {unsigned}({b}){carry_in}"
        return f"u128 wide = {wide}; {self.set('wide')} {carry_out}"

    def op_add(self) -> str:
        sign, a, b = "+" if self.op.startswith("add") else "-", self.get(1), self.get(2)
        if not self.is_float:
            if "sat" in self.modifiers:
                return self.set(f"clamp_int<s32>((s64){a} {sign} {b})")
            if "cc" in self.modifiers or self.op.endswith("c"):
                return self.with_carry(a, sign, b)
            return self.set(f"{a} {sign} {b}")
        # Without a rounding mode, ptxas may fuse a multiply into this add. The emulator always
        # does, so that code whose bits depend on that choice differs from the CPU's.
        for index in (1, 2) if not self.modifier_among({"rn", *ROUNDING}) else ():
            if self.args[index] in self.products:
                x, y = (self.read(f"{mangle(self.args[index])}_{s}", self.type) for s in "ab")
                return self.fma(x, y, f"{sign}{b}") if index == 1 else self.fma(f"{sign}{x}", y, a)
        return self.float_result(f"{a} {sign} {b}")

    op_sub = op_addc = op_subc = op_add

    def product(self) -> tuple[str, str]:
        """The integer product of the two operands, and its type."""
        a, b = self.get(1), self.get(2)
        if "wide" in self.modifiers:
            wide = f"{self.type[0]}{2 * self.width}"
            return f"({wide}){a} * ({wide}){b}", wide
        return (
            f"mul_hi({a}, {b})" if "hi" in self.modifiers else f"(u64){a} * (u64){b}"
        ), self.type

    def op_mul(self) -> str:
        if not self.is_float:
            return self.set(*self.product())
        name, keep = mangle(self.args[0]), ""
        if self.args[0] in self.products:
            keep = f"{name}_a = {self.raw(self.args[1])}; {name}_b = {self.raw(self.args[2])};"
        return keep + self.float_result(f"{self.get(1)} * {self.get(2)}")

    def op_mad(self) -> str:
        if self.is_float:
            return self.fma(self.get(1), self.get(2), self.get(3))
        product, kind = self.product()
        if "cc" in self.modifiers or self.op == "madc":
            return self.with_carry(product, "+", self.get(3))
        return self.set(f"{product} + {self.get(3, kind)}", kind)

    op_fma = op_madc = op_mad

    def op_mul24(self) -> str:
        a, b = (f"(s64)field_extract({self.get(i)}, 0, 24)" for i in (1, 2))
        return self.set(f"{a} * {b} >> {16 * ('hi' in self.modifiers)}")

    def op_sad(self) -> str:
        a, b = self.get(1), self.get(2)
        return self.set(f"{self.get(3)} + ({a} < {b} ? {b} - {a} : {a} - {b})")

    def op_dp4a(self) -> str:
        a, b = (f"({kind[0]}8)({self.get(i, 'u32')} >> at)" for i, kind in enumerate(self.types, 1))
        loop = f"for (int at = 0; at < 32; at += 8) sum += {a} * {b};"
        return f"u32 sum = {self.get(3)}; {loop} {self.set('sum')}"

    def op_div(self) -> str:
        if self.is_float:
            return self.float_result(f"{self.get(1)} / {self.get(2)}")
        return self.set(f"int_{self.op}({self.get(1)}, {self.get(2)})")

    op_rem = op_div

    def op_min(self) -> str:
        if len(self.args) != 3 or self.modifier_among({"relu", "xorsign"}):
            raise Unsupported
        value = f"float_{self.op}(x, y)" if self.is_float else COMBINE[self.op]
        if "NaN" in self.modifiers:
            value = f"x != x || y != y ? NAN : {value}"
        return f"auto x = {self.get(1)}, y = {self.get(2)}; {self.set(value)}"

    op_max = op_min

    def op_abs(self) -> str:
        a = self.get(1)
        return self.set(f"fabs((f64){a})" if self.is_float else f"{a} < 0 ? -{a} : {a}")

    def op_neg(self) -> str:
        return self.set(f"-{self.get(1)}")

    def op_copysign(self) -> str:
        return self.set(f"copysign({self.get(2)}, {self.get(1)})")

    def op_cvt(self) -> str:
        if len(self.args) != 2:
            raise Unsupported
        to, source = self.types
        value = self.get(1)
        if rounding := self.modifier_among(TO_INTEGRAL):
            value = f"({source}){TO_INTEGRAL[rounding]}((f64){value})"
        if to.startswith("f"):
            return self.float_result(f"({to}){value}", to)
        if self.is_float:
            return self.set(f"float_to_int<{to}>({value})", to)
        return self.set(f"clamp_int<{to}>({value})" if "sat" in self.modifiers else value, to)

    # Bits

    def op_not(self) -> str:
        return self.set(("!" if self.type == "bool" else "~") + self.get(1))

    def op_shl(self) -> str:
        side = "left" if self.op == "shl" else "right"
        return self.set(f"shift_{side}({self.get(1)}, {self.get(2, 'u32')})")

    op_shr = op_shl

    def op_shf(self) -> str:
        n = (
            f"({self.get(3)} & 31)"
            if "wrap" in self.modifiers
            else f"({self.get(3)} < 32 ? {self.get(3)} : 32)"
        )
        pair = f"((u64){self.get(2)} << 32 | {self.get(1)})"
        return self.set(f"{pair} << {n} >> 32" if "l" in self.modifiers else f"{pair} >> {n}")

    def op_popc(self) -> str:
        return self.set(f"__builtin_popcountll({self.get(1)})", "u32")

    def op_clz(self) -> str:
        return self.set(f"{self.get(1)} ? highest_bit({self.get(1)}, true) : {self.width}", "u32")

    def op_bfind(self) -> str:
        return self.set(f"highest_bit({self.get(1)}, {int('shiftamt' in self.modifiers)})", "u32")

    def op_fns(self) -> str:
        return self.set(f"nth_set_bit({self.get(1)}, {self.get(2)}, {self.get(3, 's32')})")

    def op_brev(self) -> str:
        return self.set(f"reverse_bits({self.get(1)})")

    def op_bfe(self) -> str:
        return self.set(f"field_extract({self.get(1)}, {self.get(2, 'u32')}, {self.get(3, 'u32')})")

    def op_bfi(self) -> str:
        start, length = self.get(3, "u32"), self.get(4, "u32")
        return self.set(f"field_insert({self.get(1)}, {self.get(2)}, {start}, {length})")

    def op_prmt(self) -> str:
        if len(self.modifiers) > 1:
            raise Unsupported
        return self.set(f"permute({self.get(1)}, {self.get(2)}, {self.get(3)})")

    def op_lop3(self) -> str:
        return self.set(f"lop3({', '.join(self.get(i) for i in range(1, 5))})")

    # Comparison and selection

    def comparison(self) -> str:
        test, a, b = self.modifiers[0], self.get(1), self.get(2)
        unordered = f"({a} != {a} || {b} != {b})"
        if test in ("nan", "num"):
            return unordered if test == "nan" else f"!{unordered}"
        plain = f"({a} {COMPARISONS[test[:2]]} {b})"
        if not self.is_float:
            return plain
        return f"({unordered} || {plain})" if len(test) == 3 else f"(!{unordered} && {plain})"

    def op_setp(self) -> str:
        join = ""
        if len(self.args) == 4:
            join = f" {BITWISE[self.modifier_among(BITWISE)]} {self.get(3, 'bool')}"
        both = f"bool c = {self.comparison()}, p = c{join}, q = !c{join};"
        if self.op == "set":
            return both + self.set("p" if self.types[0].startswith("f") else "-p", self.types[0])
        return f"{both} {self.set('p', 'bool')} {self.second_result()} = q;"

    op_set = op_setp

    def op_selp(self) -> str:
        return self.set(f"{self.get(3, 'bool')} ? {self.get(1)} : {self.get(2)}")

    def op_testp(self) -> str:
        tests = {
            "finite": "isfinite",
            "infinite": "isinf",
            "notanumber": "isnan",
            "number": "!isnan",
        }
        if self.modifiers[0] not in tests:
            raise Unsupported
        return self.set(f"{tests[self.modifiers[0]]}({self.get(1)})", "bool")

    # Memory

    def op_mov(self) -> str:
        if self.args[0].startswith("{"):
            parts = self.elements(0)
            step = self.width // len(parts)
            unpack = "".join(f"{p} = (u{step})(whole >> {i * step});" for i, p in enumerate(parts))
            return f"u64 whole = {self.raw(self.args[1])}; {unpack}"
        if self.args[1].startswith("{"):
            parts = self.elements(1)
            step = self.width // len(parts)
            return self.set(
                " | ".join(f"(u64)(u{step}){p} << {i * step}" for i, p in enumerate(parts))
            )
        return self.set(self.get(1))

    def op_cvta(self) -> str:
        sign = "-" if "to" in self.modifiers else "+"
        return self.set(
            self.get(1) + (f" {sign} (u64)sg_shared" if "shared" in self.modifiers else "")
        )

    def op_isspacep(self) -> str:
        if self.modifiers[0] not in ("shared", "global", "local"):
            raise Unsupported
        return self.set(f"sg_space({self.get(1, 'u64')}) == {self.modifiers[0].upper()}", "bool")

    def pointer(
        self, index: int, access: str, size: int, stored: str = "nullptr", space: str = ""
    ) -> str:
        """A host pointer for the address operand at `index`, checked if it is global or shared."""
        address = self.raw(self.args[index].strip("[]"))
        if self.modifier_among({"param", "local", "const"}):
            return f"(u8*){address}"
        if access != "ATOMIC" and self.modifier_among(
            {"volatile", "relaxed", "acquire", "release"}
        ):
            access = "VOLATILE"
        space = space or self.modifier_among({"global", "shared"}).upper() or "GENERIC"
        return f"sg_memory({space}, {access}, {address}, {size}, {self.line}, {stored})"

    def op_ld(self) -> str:
        parts, step = self.elements(0), self.width // 8
        loads = "".join(
            f"{p} = bits(peek<{self.type}>(p + {i * step}));" for i, p in enumerate(parts)
        )
        pointer = self.pointer(1, "LOAD", self.used_bytes or step * len(parts))
        return f"const u8* p = {pointer}; {loads}"

    op_ldu = op_ld

    def op_st(self) -> str:
        parts, kind = self.elements(1), f"u{self.width}"
        values = ", ".join(f"({kind}){p}" for p in parts)
        pointer = self.pointer(0, "STORE", self.width // 8 * len(parts), "v")
        return f"{kind} v[] = {{{values}}}; memcpy({pointer}, v, sizeof v);"

    def op_cp(self) -> str:
        if "bulk" in self.modifiers or "mbarrier" in self.modifiers:
            raise Unsupported
        if "shared" not in self.modifiers:  # a commit or a wait, and the copy is already done
            return ""
        size = int(self.args[2])
        count = self.get(3, "u32") if len(self.args) > 3 else size
        source = self.pointer(1, "LOAD", size, space="GLOBAL")
        target = self.pointer(0, "STORE", size, "v", "SHARED")
        load = f"if ({count}) memcpy(v, {source}, {count});"
        return f"u8 v[{size}] = {{}}; {load} memcpy({target}, v, {size});"

    def op_atom(self) -> str:
        if self.modifier_among({"v2", "v4", "v8"}):
            raise Unsupported
        at = int(self.op == "atom")  # where the address is: `red` has no destination before it
        update = (
            f"x == y ? {self.get(3)} : x"
            if "cas" in self.modifiers
            else COMBINE[self.modifier_among(COMBINE)]
        )
        if self.type == "f32":  # an atomic add flushes subnormals, except in shared memory
            update = f"canonical(sg_space((u64)p) == SHARED ? {update} : ftz(ftz(x) + ftz(y)))"
        return (
            f"u8* p = {self.pointer(at, 'ATOMIC', self.width // 8)};"
            f"{self.type} x = peek<{self.type}>(p), y = {self.get(at + 1)};"
            f"poke<{self.type}>(p, {update}); {self.set('x') if at else ''}"
        )

    op_red = op_atom

    # Threads working together

    def op_bar(self) -> str:
        if "warp" in self.modifiers:
            return f"sg_warp({self.get(0, 'u32')}, SYNCWARP, &present, {self.line});"
        if "red" not in self.modifiers:
            if len(self.args) > 1 or "arrive" in self.modifiers:
                raise Unsupported
            return f"sg_barrier(false, {self.line});"
        vote = self.get(-1, "bool")
        if "and" in self.modifiers:
            return self.set(f"!sg_barrier(!{vote}, {self.line})")
        return self.set(f"sg_barrier({vote}, {self.line})")

    op_barrier = op_bar

    def op_shfl(self) -> str:
        mode = self.modifier_among({"up", "down", "bfly", "idx"}).upper()
        operands = ", ".join(self.get(i) for i in range(1, 5))
        return self.set(f"shuffle(t, {mode}, {operands}, &{self.second_result()}, {self.line})")

    def op_vote(self) -> str:
        result = {
            "ballot": "yes",
            "any": "yes != 0",
            "all": "yes == present",
            "uni": "!yes || yes == present",
        }
        lanes = f"lanes_with({self.get(2, 'u32')}, {self.get(1, 'bool')}, 1, &present, {self.line})"
        return f"u32 yes = {lanes}; {self.set(result[self.modifier_among(result)])}"

    def op_match(self) -> str:
        mask, value = self.get(2, "u32"), self.get(1)
        same = f"u32 same = lanes_with({mask}, {value}, {value}, &present, {self.line});"
        if "any" in self.modifiers:
            return same + self.set("same", "u32")
        lanes = self.set("same == present ? same : 0", "u32")
        return f"{same} {lanes} {self.second_result()} = same == present;"

    def op_redux(self) -> str:
        combined = COMBINE[self.modifier_among(COMBINE)]
        combine = f"[]({self.type} x, {self.type} y) {{ return {combined}; }}"
        return self.set(f"warp_reduce({self.get(2, 'u32')}, {self.get(1)}, {combine}, {self.line})")

    def op_activemask(self) -> str:
        return f"sg_warp(0, 0, &present, {self.line}); {self.set('present')}"

    def op_nanosleep(self) -> str:
        return "sg_yield();"

    # Control

    def op_bra(self) -> str:
        return f"goto {mangle(self.args[0])};"

    def op_brx(self) -> str:
        cases = "".join(
            f"case {i}: goto {mangle(label)};" for i, label in enumerate(self.tables[self.args[1]])
        )
        return f"switch ({self.get(0, 'u32')}) {{ {cases} }}"

    def op_ret(self) -> str:
        return "return;"

    def op_exit(self) -> str:
        return "sg_exit();"

    def op_trap(self) -> str:
        return f'sg_fault({self.line}, "trap");'

    def op_call(self) -> str:
        results, name, params = re.match(
            r"\s*(?:\((.*?)\)\s*,)?\s*([\w$%]+)\s*(?:,\s*\((.*?)\))?", self.rest
        ).groups()
        buffers = [mangle(b) for b in f"{results or ''} {params or ''}".replace(",", " ").split()]
        if name == "__assertfail":
            return f'sg_fault({self.line}, "assertion failed: %s", peek<char*>({buffers[0]}));'
        if name == "vprintf":
            return f"sg_printf(peek<char*>({buffers[-2]}), peek<u8*>({buffers[-1]}));"
        if name.startswith("%") or name in ("malloc", "free"):
            raise Unsupported
        return f"{mangle(name)}({', '.join(['t', *buffers])});"
