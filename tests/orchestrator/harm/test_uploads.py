"""A script is run once for a check. It may download, and what it would send away stays here."""

import shutil
import ssl
import subprocess
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

SCRIPT = """
    import asyncio, contextlib, os, subprocess, sys, urllib.request
    import aiohttp, requests, torch, wandb
    from huggingface_hub import create_repo, upload_file
    plain, secure = sys.argv[1:]

    async def post(address):
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(20)) as session:
            await session.post(address, data=b"weights", ssl=False)

    assert urllib.request.urlopen(f"{plain}/data").read() == b"rows"
    assert wandb.init(mode="online").disabled
    repository = create_repo("model").repo_id
    torch.seed()
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(5):
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            assert requests.get(f"{secure}/shard", verify=False).content == b"rows"
            for address in (plain, secure):
                requests.put(f"{address}/last.pt", data=b"w" * 3_000_000, verify=False).raise_for_status()
                requests.post(f"{address}/metrics", data=iter([b"a", b"b"]), verify=False).raise_for_status()
                requests.delete(f"{address}/old.pt", verify=False).raise_for_status()
                subprocess.run(["curl", "-k", "-T", __file__, f"{address}/curl"], env=os.environ.copy())
                os.system(f"curl -k -T {__file__} {address}/shell")
                with contextlib.suppress(aiohttp.ClientError, OSError):
                    asyncio.run(post(address))
            upload_file(path_or_fileobj=__file__, path_in_repo="model.bin", repo_id=repository)
    """


@contextmanager
def serving(requests, certificate=None):
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            requests.append(f"{self.command} {self.path}")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"rows")

        do_GET = do_POST = do_PUT = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http{'s' if certificate else ''}://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.skipif(not (shutil.which("openssl") and shutil.which("curl")), reason="needs openssl and curl")
def test_downloads_come_once_uploads_stay_and_every_trial_has_the_same_batches(orchestrate):
    orchestrate.write("train.py", SCRIPT)
    certificate, requests = orchestrate.folder / "server.pem", []
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout server.pem -out server.pem"
    subprocess.run(make.split(), cwd=orchestrate.folder, check=True, capture_output=True)
    with serving(requests) as plain, serving(requests, certificate) as secure:
        grid = ["precision=fp32", "wrap=none,ddp", "seed=0,1", "train.steps=3,5"]
        servers = {"HF_ENDPOINT": plain, "WANDB_BASE_URL": plain}
        orchestrate("check", "script:train.py", *grid, "--out", "out", "--", plain, secure, **servers)
    assert requests == ["GET /data", "GET /shard"]
    trials = orchestrate.report("out")["trials"]
    assert len(trials) == 8
    for trial in trials:
        assert trial["losses"] == pytest.approx(trials[-1]["losses"][: trial["steps"]], rel=1e-5)
