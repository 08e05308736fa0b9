"""URLs, against nginx and an S3 server on loopback."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
import torch
from support import servers
from support.assemble import WRITERS, flipped, saved
from support.common import HANG_SECONDS, MIB, large_state, noise, run_forked, sample_state
from support.compare import assert_same
from support.dcp_files import halves, write_chunks

import tensorlift

pytest.importorskip("s3fs", reason="the remote extra is not installed")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def port_of(root, tmp_path_factory):
    ports = {}
    with contextlib.ExitStack() as stack:

        def started(kind):
            if kind not in ports:
                server = {"http": servers.nginx, "s3": servers.s3}[kind]
                ports[kind] = stack.enter_context(server(root, tmp_path_factory.mktemp(kind)))
            return ports[kind]

        yield started


class Site:
    def __init__(self, kind, folder, relay):
        self.folder, self.relay = folder, relay
        self.base = f"{relay.url}/{folder.name}" if kind == "http" else f"s3://{folder.name}"
        s3 = {"key": "key", "secret": "secret", "endpoint_url": relay.url}
        self.options = {"storage_options": s3} if kind == "s3" else {}

    def put(self, data, name="model.pt"):
        (self.folder / "upload").write_bytes(data)
        (self.folder / "upload").replace(self.folder / name)
        return f"{self.base}/{name}"

    def load(self, url, **options):
        return tensorlift.load(url, **self.options, **options)


@pytest.fixture(params=["http", "s3"])
def site(request, root, port_of, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("TMPDIR", "/no/local/copy")
    folder = root / f"bucket{len(os.listdir(root))}"
    folder.mkdir()
    with servers.Relay(port_of(request.param)) as relay:
        yield Site(request.param, folder, relay)


only_http = pytest.mark.parametrize("site", ["http"], indirect=True)


@pytest.mark.parametrize("form", ["zip", "legacy", "deflated", "safetensors"])
def test_every_format(site, form):
    assert_same(site.load(site.put(WRITERS[form](large_state()))), large_state())


def test_a_large_file_is_read_once_and_in_parallel(site):
    state = {f"w{i}": noise(MIB, seed=i) for i in range(8)}
    assert_same(site.load(site.put(saved(state))), state)
    assert site.relay.sent_bytes < 33 * MIB
    assert site.relay.connections > 2


def test_requests_have_the_size_that_s3_advises(site):
    want = noise(12 * MIB)
    assert_same(site.load(site.put(WRITERS["safetensors"]({"w": want})))["w"], want)
    assert site.relay.requests <= 7 + 5  # Its 48 MiB, and the header.


def test_a_forked_child_reads_and_leaves_its_parent_able_to(site):
    state = large_state()
    url = site.put(saved(state))
    with tensorlift.safe_open(url, **site.options) as file:

        def read():
            assert_same(file.get_tensor("b"), state["b"])
            assert_same(site.load(url), state)

        read()
        run_forked(read)
        read()


FORK_AND_EXIT = """
import json, os, sys, tensorlift
def read():
    tensorlift.safe_open(sys.argv[1], "numpy", **json.loads(sys.argv[2])).get_tensor("w")
read()
if os.fork() == 0:
    sys.exit()
os.wait()
read()
"""


def test_a_child_that_exits_leaves_its_parent_the_connection(site):
    url = site.put(WRITERS["safetensors"]({"w": noise(9)}))
    command = [sys.executable, "-c", FORK_AND_EXIT, url, json.dumps(site.options)]
    subprocess.run(command, check=True, timeout=HANG_SECONDS)
    assert site.relay.connections == 1


def test_many_small_tensors_take_few_requests(site):
    state = {f"w{i}": noise(256, seed=i) for i in range(2000)}
    assert_same(site.load(site.put(saved(state))), state)
    assert site.relay.requests < 40


def test_a_selection_and_a_slice_fetch_only_their_part(site):
    state = {"small": noise(9), "large": noise(2048, 1024)}
    url = site.put(saved(state))
    assert_same(site.load(url, keys="small"), {"small": state["small"]})
    with tensorlift.safe_open(url, **site.options) as file:
        assert_same(file.get_slice("large")[100:200, :7], state["large"][100:200, :7].clone())
    assert site.relay.sent_bytes < MIB


def test_shards(site):
    state = sample_state()
    files = {name: f"part {index % 2}#.bin" for index, name in enumerate(state)}
    for file in set(files.values()):
        site.put(saved({name: state[name] for name in state if files[name] == file}), file)
    url = site.put(json.dumps({"weight_map": files}).encode(), "pytorch_model.bin.index.json")
    assert_same(site.load(site.base if site.options else url), state)
    (site.folder / "part 1#.bin").unlink()
    with pytest.raises(tensorlift.CorruptError, match=r"part 1#.bin.* is missing"):
        site.load(url)


@pytest.mark.parametrize("site", ["s3"], indirect=True)
def test_a_variant_in_a_remote_folder(site):
    site.put(saved({"w": torch.zeros(1)}), "pytorch_model.bin")
    url = site.put(saved({"w": torch.ones(1)}), "pytorch_model.fp16.bin")
    assert site.load(site.base)["w"].item() == 0
    assert site.load(site.base, variant="fp16")["w"].item() == 1
    with pytest.raises(tensorlift.ArgumentError, match="URL of a folder"):
        site.load(url, variant="fp16")


def test_dropped_connections_are_tried_again(site):
    url, site.relay.cuts = site.put(saved(large_state())), 4
    assert_same(site.load(url), large_state())
    assert site.relay.cuts == 0


@only_http
def test_retries_are_bounded(site, clock):
    url, site.relay.cuts = site.put(saved(noise(MIB // 8))), 1000
    with pytest.raises(OSError, match=r"model\.pt: gave up after \d+ attempts"):
        site.load(url)
    assert 60 < clock.seconds < 70
    assert 1000 - site.relay.cuts < 35
    with pytest.raises(OSError, match="503"):
        site.load(f"{site.relay.url}/broken/model.pt")


@pytest.mark.parametrize("count", [2 * MIB, 5], ids=["same size", "shorter"])
def test_an_object_that_changes_midway_is_an_error(site, count):
    write = WRITERS["safetensors"]  # With no checksum to give it away.
    url = site.put(write({"w": noise(2 * MIB, seed=1)}))
    os.utime(site.folder / "model.pt", (1e9, 1e9))
    is_replaced = []

    def replace(_done, _total):
        is_replaced or is_replaced.append(site.put(write({"w": noise(count, seed=2)})))

    with pytest.raises(tensorlift.CorruptError, match="changed"):
        site.load(url, progress=replace)


def test_damage_and_absence(site):
    state = large_state()
    with pytest.raises(tensorlift.CorruptError, match="checksum"):
        site.load(site.put(flipped(saved(state), state["b"])))
    with pytest.raises(tensorlift.CorruptError, match="empty"):
        site.load(site.put(b""))
    with pytest.raises(FileNotFoundError, match="absent"):
        site.load(f"{site.base}/absent.pt")


@only_http
def test_a_server_that_ignores_range(site, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    url = site.put(saved(large_state())).replace("/bucket", "/whole/bucket")
    site.relay.cuts = 1
    with pytest.warns(UserWarning, match="ignores Range"):
        assert_same(site.load(url), large_state())
    assert site.relay.requests == 2


@only_http
def test_redirects_headers_and_secrets(site):
    url = site.put(saved(sample_state()))
    assert_same(site.load(url.replace("/bucket", "/moved/bucket")), sample_state())
    private = url.replace("/bucket", "/private/bucket") + "?signature=hush"
    with pytest.raises(PermissionError, match=r"model\.pt") as caught:
        site.load(private)
    assert "hush" not in str(caught.value)
    options = {"headers": {"Authorization": "Bearer key"}}
    assert_same(site.load(private, storage_options=options), sample_state())


@only_http
def test_load_into(site):
    model, want = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2).state_dict()
    tensorlift.load_into(model, site.put(saved(want)))
    assert_same(model.state_dict(), want)


def test_what_is_no_usable_url(write):
    with pytest.raises(tensorlift.UnsupportedError, match="nonesuch"):
        tensorlift.load("nonesuch://bucket/model.pt")
    with pytest.raises(tensorlift.ArgumentError, match="URL"):
        tensorlift.load(write(saved(1)), storage_options={"anon": True})


def test_a_distributed_checkpoint(site):
    want = noise(600, 700)
    write_chunks(site.folder / "step", {"w": (want, halves(want, 1))})
    assert_same(site.load(f"{site.base}/step/.metadata"), {"w": want})
    assert site.relay.requests < 25
    if site.options:  # HTTP lists no folders.
        assert_same(site.load(f"{site.base}/step"), {"w": want})


def test_split_gguf_files(site):
    from support.gguf_files import assert_same_bits, blocks, dequantised, write_gguf

    tensors = {name: blocks("Q4_K", 512, 1024, seed=i) for i, name in enumerate("ab")}
    write_gguf(site.folder / "m.gguf", tensors, split_max_tensors=1)
    got = site.load(f"{site.base}/m-00001-of-00002.gguf")
    assert_same_bits(got["b"], dequantised(site.folder / "m-00002-of-00002.gguf")["b"])
    assert site.relay.requests < 30


@only_http
def test_the_command_through_python(site, tmp_path):
    url, out = site.put(saved(sample_state())), tmp_path / "out.pt"

    def run(*words):
        command = [sys.executable, "-m", "tensorlift", *words, "--json"]
        return json.loads(subprocess.check_output(command, timeout=HANG_SECONDS))

    assert len(run("inspect", url)["tensors"]) == len(sample_state())
    run("convert", url, out)
    assert run("diff", out, url)["equal"] == len(sample_state())
