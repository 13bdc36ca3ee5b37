import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.models.real import chat_model
from tests.support.services.server import serving


@pytest.mark.long
@pytest.mark.timeout(1200)  # compiling alone takes three minutes of a fast core
def test_a_wheel_built_from_the_sdist_serves_outside_the_checkout(tmp_path):
    tools = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, Path(__file__).parents[2]]
    subprocess.run(build, check=True, env=tools)
    (wheel,) = tmp_path.glob("*.whl")

    # A new environment that borrows this one's dependencies, but not its editable Shoal.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (packages,) = (tmp_path / "env/lib").glob("*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = tmp_path / "env/bin/python"
    install = ["install", "--no-index", "--no-deps", "--ignore-installed", wheel]
    subprocess.run([sys.executable, "-m", "pip", "--python", python, *install], check=True)
    where = subprocess.check_output(
        [python, "-c", "import shoal.engine as e; print(e.__file__)"], cwd=tmp_path, text=True
    )
    assert Path(where.strip()).is_relative_to(packages)

    with serving(chat_model(), command=[python.with_name("shoal")], cwd=tmp_path) as server:
        ask = {"model": chat_model(), "messages": [{"role": "user", "content": "What is the capital of France?"}]}
        reply = server.client().chat.completions.create(**ask, temperature=0)
        assert "Paris" in reply.choices[0].message.content
