"""Regenerates the stubs beside the `.proto` files. With `--check`, fails if they are stale."""

import argparse
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PACKAGE = Path("toolmesh/v1")


def generate_stubs(output_directory: Path) -> None:
    scripts_directory = sysconfig.get_path("scripts")
    plugins = {
        name: shutil.which(f"protoc-gen-{name}", path=scripts_directory)
        for name in ("mypy", "mypy_grpc")
    }
    command = [
        *(sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}"),
        *(f"--plugin=protoc-gen-{name}={path}" for name, path in plugins.items()),
        *(f"--{name}_out={output_directory}" for name in ("python", "grpc_python")),
        *(f"--{name}_out=quiet:{output_directory}" for name in plugins),
        *sorted(map(str, (ROOT / PACKAGE).glob("*.proto"))),
    ]
    subprocess.run(command, check=True)


def read_stubs(root: Path) -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in (root / PACKAGE).glob("*_pb2*")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail on stale stubs; write no files")
    check_only = parser.parse_args().check
    with tempfile.TemporaryDirectory() as directory:
        generate_stubs(Path(directory))
        generated_stubs = read_stubs(Path(directory))
    stale_names = sorted({name for name, _ in generated_stubs.items() ^ read_stubs(ROOT).items()})
    if check_only and stale_names:
        sys.exit(f"Stale stubs: {', '.join(stale_names)}. Run `make protos`.")
    for name in stale_names:
        if name in generated_stubs:
            (ROOT / PACKAGE / name).write_text(generated_stubs[name], "utf-8")
        else:
            (ROOT / PACKAGE / name).unlink()


if __name__ == "__main__":
    main()
