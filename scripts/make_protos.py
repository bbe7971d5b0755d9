"""Generate the Python stubs from protos/. Usage: make_protos.py OUTPUT_FOLDER"""

import subprocess
import sys
import tempfile
from pathlib import Path

PROTOS = Path(__file__).resolve().parent.parent / "protos"


def main(output: Path) -> None:
    sources = sorted(PROTOS.rglob("*.proto"))
    with tempfile.TemporaryDirectory() as scratch:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTOS}"]
        services = [source for source in sources if "\nservice " in source.read_text()]
        subprocess.run([*protoc, f"--python_out={scratch}", f"--pyi_out={scratch}", *sources], check=True)
        subprocess.run([*protoc, f"--grpc_python_out={scratch}", *services], check=True)
        for stale in output.glob("*_pb2*"):
            stale.unlink()
        for stub in Path(scratch).rglob("*_pb2*"):
            # The protobuf package is tokenyard.v1, and the Python one is tokenyard.protocol.
            (output / stub.name).write_text(stub.read_text().replace("from tokenyard.v1 import", "from . import"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
