"""Virtual environments that are made without a package index."""

import importlib.metadata
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[3]


@dataclass
class Environment:
    """A virtual environment with no pip of its own."""

    python: Path
    packages: Path  # its site-packages

    def pip(self, *arguments):
        subprocess.run([sys.executable, "-m", "pip", "--quiet", "--python", self.python, *arguments], check=True)

    def install(self, wheel):
        self.pip("install", "--no-index", "--no-deps", "--no-compile", "--ignore-installed", wheel)

    def run(self, code, *arguments):
        """Runs Python code, with nothing of the checkout on its path, and returns what it printed."""
        return subprocess.check_output([self.python, "-I", "-c", code, *map(str, arguments)], text=True).strip()

    def borrow(self, *requirements):
        """Links in the files of the running environment's distributions of these names, and of all that they need."""
        waiting = [Requirement(text) for text in requirements]
        seen = set()
        while waiting:
            requirement = waiting.pop()
            if (requirement.name, *requirement.extras) in seen:
                continue
            seen.add((requirement.name, *requirement.extras))
            distribution = importlib.metadata.distribution(requirement.name)
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (self.packages / name).is_symlink():
                    (self.packages / name).symlink_to(distribution.locate_file(name))
            for needed in map(Requirement, distribution.requires or ()):
                extras = ("", *requirement.extras)
                if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in extras):
                    waiting.append(needed)


def new_environment(folder):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = (folder / "lib").glob("*/site-packages")
    return Environment(folder / "bin/python", packages)


def build_client_wheel(folder):
    """Builds `client/` with no compiler or CMake on the path, and returns the wheel."""
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT / "client"]
    subprocess.run(build, check=True, env={"PATH": ""})
    (wheel,) = folder.glob("*.whl")
    return wheel
