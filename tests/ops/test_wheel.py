import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.models.real import chat_model
from tests.support.services.environments import build_client_wheel, new_environment
from tests.support.services.server import serving


@pytest.mark.long
@pytest.mark.exhaustive
@pytest.mark.timeout(1200)  # compiling alone takes three minutes of a fast core
def test_a_wheel_built_from_the_sdist_serves_outside_the_checkout(tmp_path):
    tools = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, Path(__file__).parents[2]]
    subprocess.run(build, check=True, env=tools)
    (wheel,) = tmp_path.glob("*.whl")
    client_wheel = build_client_wheel(tmp_path / "client")

    # A new environment that borrows this one's dependencies, but not its editable Shoal.
    env = new_environment(tmp_path / "env")
    (env.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    env.install(client_wheel)
    env.install(wheel)
    where = env.run("import shoal.engine as e; print(e.__file__)")
    assert Path(where).is_relative_to(env.packages / "shoal")
    env.pip("uninstall", "--yes", "shoal-client")

    with serving(chat_model(), command=[env.python.with_name("shoal")], cwd=tmp_path) as server:
        ask = {"model": chat_model(), "messages": [{"role": "user", "content": "What is the capital of France?"}]}
        reply = server.client().chat.completions.create(**ask, temperature=0)
        assert "Paris" in reply.choices[0].message.content
