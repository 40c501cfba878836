"""A virtual environment outside the checkout, as a user of one package would have."""

import json
import os
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from train_sandbox import CORE, DIRECTORIES, ROOT, Repository

SMOKE = Path(__file__).parent / "smoke"
UV = (sys.executable, "-m", "uv", "pip")


def run(*command, expect=0, **options):
    __tracebackhide__ = True  # pytest would print `options`, which holds the user's variables
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == expect, done.stdout + done.stderr
    return done


class Environment:
    """Starts with pip and the third-party packages that `package` and the core declare.

    Those come from the user's usual index. Ours are then installed with every index setting
    removed, so no installer can fetch a stranger's package that has one of our names.
    """

    def __init__(self, directory, package):
        self.directory = directory
        self.python = directory / "bin" / "python"
        needs = [
            need
            for name in (CORE, package)
            for need in Repository(ROOT).project(name)["dependencies"]
            if canonicalize_name(Requirement(need).name) not in DIRECTORIES
        ]
        run(sys.executable, "-m", "uv", "venv", "--python", sys.executable, directory)
        # In the checkout, so that the workspace's constraints apply. Symbolic links cost no space
        # even where the temporary directory has its own file system.
        run(*UV, "install", "--link-mode=symlink", "--python", self.python, "pip", *needs, cwd=ROOT)

    def install(self, installer, *arguments):
        """Remove our packages, then install. `arguments` must replace or turn off the index."""
        run(*UV, "uninstall", "--python", self.python, *DIRECTORIES)
        command = {
            "pip": (self.python, "-m", "pip", "install"),
            "uv": (*UV, "install", "--no-config", "--python", self.python),
        }[installer]
        self.run(*command, *arguments)

    def run(self, *command, expect=0):
        settings = ("PIP_", "UV_INDEX", "UV_EXTRA_INDEX", "UV_DEFAULT_INDEX", "UV_FIND", "PYTHON")
        variables = {
            name: text for name, text in os.environ.items() if not name.startswith(settings)
        }
        variables["PIP_CONFIG_FILE"] = os.devnull
        variables["PATH"] = os.pathsep.join([str(self.python.parent), variables["PATH"]])
        return run(*command, expect=expect, cwd=self.directory, env=variables)

    def our_packages(self):
        listing = json.loads(run(*UV, "list", "--python", self.python, "--format=json").stdout)
        return {row["name"]: row["version"] for row in listing if row["name"] in DIRECTORIES}

    def lower_with(self, add_on):
        """Lower a model that stock ExecuTorch gets wrong, and check the result."""
        self.run(self.python, SMOKE / f"lower_with_{add_on.replace('-', '_')}.py")
