import json
from importlib.metadata import version

LOOKS_AROUND = """
import json, os, psutil

def build():
    driver = psutil.Process().parent().parent()
    family = driver.children(recursive=True)
    sockets = [link for process in (driver, *family) for link in process.net_connections("inet")]
    seen = {
        "commands": [" ".join(process.cmdline()) for process in family],
        "peers": [link.raddr.ip for link in sockets if link.raddr],
        "imports_arrow": [p.pid for p in (driver, *family) if p.name().startswith("ray::") or p is driver
                          if any("pyarrow" in part.path for part in p.memory_maps())],
        "home": os.environ["HOME"],
        "key": os.environ.get("WANDB_API_KEY"),
    }
    json.dump(seen, open("seen.json", "w"))
    return nn.Linear(8, 1)
"""


def test_a_private_ray_stays_on_loopback_without_unused_services_and_out_of_the_users_home(orchestrate):
    orchestrate.recipe(changes=LOOKS_AROUND)
    (home := orchestrate.folder / "home").mkdir()
    orchestrate(
        "check",
        "model.py",
        "precision=fp32",
        "train.steps=2",
        "--address=local",
        HOME=str(home),
        WANDB_API_KEY="secret",
    )
    seen = json.loads((orchestrate.folder / "seen.json").read_text())
    assert any("raylet" in command for command in seen["commands"])
    for service in ("/dashboard.py", "/monitor.py", "/log_monitor.py"):
        assert not any(service in command for command in seen["commands"])
    if version("ray").startswith("2.61."):
        scripts = [command.partition(" --")[0] for command in seen["commands"]]
        assert sum(script.endswith("idle_agent.py") for script in scripts) == 2
        assert not seen["imports_arrow"]
    assert seen["peers"] and all(peer.endswith(("127.0.0.1", "::1")) for peer in seen["peers"])
    assert (seen["home"], seen["key"]) == (str(home), None)
    assert not list(home.glob("*ray*"))
