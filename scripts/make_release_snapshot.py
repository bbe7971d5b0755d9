"""Remake tests/release/snapshot/ from a released commit: `python scripts/make_release_snapshot.py COMMIT`."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PUBLIC_PROTOS = ("tokenyard/v1/common.proto", "tokenyard/v1/inference.proto")


def unpack(commit: str, folder: Path) -> None:
    """Make the commit's package the one that is imported, here and in every process that starts from here."""
    archive = subprocess.check_output(["git", "archive", commit, "services", "protos"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    (folder / "services").rename(folder / "tokenyard")
    sys.path[:0] = [str(folder), str(ROOT)]
    os.environ["PYTHONPATH"] = str(folder)


def take_snapshot(commit: str, folder: Path) -> None:
    import tokenyard
    from tests.release import client, commands, requests, responses, snapshots
    from tests.support.checkpoints import write_checkpoint
    from tests.support.scripted import KEY, write_scripted
    from tests.support.servers import Processes

    assert Path(tokenyard.__file__).is_relative_to(folder)
    surfaces = {
        "flags": ("Each command's flags, with their values, defaults and short forms", commands.flags()),
        "vllm-flags": ("vLLM's flags that are not settings, with the commands that take them", commands.vllm_flags()),
        "check-json": ("The keys of `check --json`", commands.check_report(write_checkpoint(folder / "tiny", "Llama"))),
        "client": ("The Python client's parameters, by position and by name, and its attributes", client.signatures()),
    }
    # The commit's C++ kernels are not built, so its server runs on plain torch.
    flags = "--backend=reference --served-model-name=scripted --reasoning-parser=qwen3 --enable-auto-tool-choice"
    with Processes() as processes:
        model = write_scripted(folder / "scripted")
        server = processes.serve(model, *flags.split(), "--tool-call-parser=hermes", f"--api-key={KEY}")
        surfaces |= {
            "metrics": ("The series of /metrics, with their types and labels", responses.metrics(server)),
            "requests": ("The routes, and the values that their fields take", requests.fields(server)),
            "idle-fields": ("The fields that are taken and not read, with such values", requests.idle_fields(server)),
            "responses": ("The keys of the responses, with their types", responses.keys(server)),
        }
    shutil.rmtree(snapshots.FOLDER, ignore_errors=True)
    for name in PUBLIC_PROTOS:
        (copy := snapshots.FOLDER / "protos" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / "protos" / name, copy)
    for name, (heading, surface) in surfaces.items():
        snapshots.write(name, f"{heading}, in {commit}.", surface)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        unpack(sys.argv[1], Path(folder))
        take_snapshot(sys.argv[1], Path(folder))


if __name__ == "__main__":
    main()
