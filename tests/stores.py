"""fsspec's own WebHDFS, DBFS and SMB file systems, on servers that are a dict and open no socket.

None of the three renames onto a name that is taken, and each says so in its own way.
"""

import base64
import errno
import io
import runpy
import stat
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock
from urllib.parse import unquote

import fsspec.implementations
from fsspec.registry import _registry

FOLDER = "/share/run[1]"


class Server:
    """One folder of files. `before_change(verb, *paths)` may raise, or return True to refuse."""

    def __init__(self):
        self.files = {}
        self.before_change = lambda verb, *paths: False

    def write(self, path, content):
        self.before_change("write", path)
        self.files[path] = content

    def delete(self, path):
        if not self.before_change("delete", path):
            self.files.pop(path, None)

    def rename(self, source, target):
        if source not in self.files or target in self.files:
            return False
        if self.before_change("rename", source, target):
            return False
        self.files[target] = self.files.pop(source)
        return True


def webhdfs(server, modules):
    def answer(body=None, status=200, **fields):
        return MagicMock(json=lambda: body, status_code=status, **{"headers": {}} | fields)

    def describe(path):
        kind = "DIRECTORY" if path == FOLDER else "FILE"
        return {
            "type": kind,
            "length": len(server.files.get(path, "")),
            "pathSuffix": Path(path).name,
        }

    def request(url, params, **options):
        path = unquote(url.partition("/webhdfs/v1")[2])
        match params["op"]:
            case "CREATE" | "APPEND":
                return answer(headers={"Location": path})
            case "RENAME":  # A refusal has the status 200 too.
                return answer({"boolean": server.rename(path, params["destination"])})
            case "DELETE":
                return answer(server.delete(path))
            case "MKDIRS":
                return answer()
            case _ if path not in (FOLDER, *server.files):
                error = {"exception": "FileNotFoundException", "message": path}
                return answer({"RemoteException": error}, 404)
            case "GETFILESTATUS":
                return answer({"FileStatus": describe(path)})
            case "LISTSTATUS":
                return answer({"FileStatuses": {"FileStatus": list(map(describe, server.files))}})
            case "OPEN":
                return answer(content=server.files[path][params["offset"] :][: params["length"]])

    modules["requests"].Session = lambda: SimpleNamespace(
        request=request,
        put=lambda path, headers: answer(server.write(path, b"")),
        post=lambda path, data, headers: answer(server.write(path, server.files[path] + data)),
    )
    return _load("webhdfs")["WebHDFS"]


def dbfs(server, modules):
    module = _load("dbfs")

    def fail(code):
        raise module["DatabricksException"](code, code)

    class Dbfs(module["DatabricksFileSystem"]):
        protocol = "dbfs"

        def __init__(self):
            super().__init__("instance", "token")

        def _send_to_api(self, method, endpoint, json):
            path = json.get("path") or json.get("handle") or json["source_path"]
            match endpoint:
                case "create":
                    server.write(path, b"")
                    return {"handle": path}
                case "add-block":
                    server.write(path, server.files[path] + base64.b64decode(json["data"]))
                case "delete":
                    server.delete(path)
                case "mkdirs" | "close":
                    pass
                case _ if path not in ("/share", FOLDER, *server.files):
                    fail("RESOURCE_DOES_NOT_EXIST")
                case "move":
                    if not server.rename(path, json["destination_path"]):
                        fail("RESOURCE_ALREADY_EXISTS")
                case "read":
                    part = server.files[path][json["offset"] :][: json["length"]]
                    return {"data": base64.b64encode(part)}
                case "list" if path == "/share":
                    return {"files": [{"path": FOLDER, "is_dir": True, "file_size": 0}]}
                case "list":
                    files = [
                        {"path": name, "is_dir": False, "file_size": len(content)}
                        for name, content in server.files.items()
                        if path in (FOLDER, name)
                    ]
                    return {"files": files}
            return {}

    return Dbfs


def smb(server, modules):
    class SMBOSError(OSError):
        """As in smbprotocol, it is never a FileNotFoundError or a FileExistsError."""

    def path_of(unc, must_exist=True):
        path = unc.removeprefix(r"\\host").replace("\\", "/")
        if must_exist and path not in (FOLDER, *server.files):
            raise SMBOSError(errno.ENOENT, "No such file or directory", unc)
        return path

    def describe(unc, port):
        mode = stat.S_IFDIR if path_of(unc) == FOLDER else stat.S_IFREG
        return MagicMock(st_mode=mode, st_size=len(server.files.get(path_of(unc), "")))

    def open_file(unc, mode, **options):
        if mode == "rb":
            return io.BytesIO(server.files[path_of(unc)])
        file = MagicMock()
        file.__enter__().write = lambda content: server.write(path_of(unc, False), content)
        return file

    def rename(source, target, port):
        if not server.rename(path_of(source), path_of(target, False)):
            raise SMBOSError(errno.EEXIST, "File exists", source)

    client = modules["smbclient"]
    client.stat, client.open_file, client.rename = describe, open_file, rename
    client.remove = lambda unc, port: server.delete(path_of(unc))
    client.listdir = lambda unc, port: [Path(path).name for path in server.files]
    return _load("smb")["SMBFileSystem"]


def _load(name):
    """Run the module apart from `sys.modules`, where it would outlast the clients made here."""
    return runpy.run_module(f"{fsspec.implementations.__name__}.{name}")


def serve(store, monkeypatch):
    """Give a new server for one of the three functions above, and the URL of its folder."""
    names = ("requests", "requests.adapters", "smbclient", "smbprotocol", "smbprotocol.exceptions")
    server, modules = Server(), {name: MagicMock() for name in names}
    modules["typing_extensions"] = SimpleNamespace(override=lambda method: method)  # for DBFS
    with monkeypatch.context() as patch:
        for name, module in modules.items():
            patch.setitem(sys.modules, name, module)
        monkeypatch.setitem(_registry, store.__name__, store(server, modules))
    return server, f"{store.__name__}://{'' if store is dbfs else 'host'}{FOLDER}"
