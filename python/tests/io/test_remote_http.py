"""What is sent over HTTP, and to whom: redirects, signed URLs, proxies and the hub."""

import json
import os
from pathlib import Path

import pytest
from support.assemble import WRITERS, saved
from support.common import MIB, large_state, noise, run_cli, sample_state
from support.compare import assert_same

import tensorlift

SIGNED = "Credential=a%2Fb%3Ac&Signature=x%2By%7E%3d~&name=%22m%22%3B"
SMALL = {"host_budget": "4MiB"}  # For many requests, several at once.


def targets(server):
    return [target for target, _ in server.seen]


def sent(server, header):
    return {headers.get(header) for _, headers in server.seen}


def redirect(server, other, data=None):
    other.files["/blob"] = data or saved(large_state())
    server.script = lambda _: (302, {"Location": f"{other.url}/blob?{SIGNED}"})
    return f"{server.url}/model.pt"


def test_a_signed_url_is_sent_as_it_is_spelled(server):
    server.files["/a:b~/model.pt"] = saved(1)
    target = f"/a%3Ab%7E/model.pt?{SIGNED}&at=::1"
    assert tensorlift.load(f"{server.url}{target}#part") == 1
    assert set(targets(server)) == {target}


def test_what_no_url_may_hold_is_escaped(server):
    server.files["/é 100%.pt"] = saved(1)
    assert tensorlift.load(f"{server.url}/é 100%.pt") == 1
    assert set(targets(server)) == {"/%C3%A9%20100%25.pt"}


def test_a_redirect_is_followed_once_and_unchanged(server, other):
    assert_same(tensorlift.load(redirect(server, other), **SMALL), large_state())
    assert len(server.seen) == 1
    assert len(other.seen) > 8
    assert set(targets(other)) == {f"/blob?{SIGNED}"}


@pytest.mark.parametrize("status", [400, 403, 410])
def test_an_expired_redirect_is_renewed_once(server, other, clock, status):
    url = redirect(server, other)
    server.script = lambda _: (307, {"Location": f"{other.url}/blob?turn={len(server.seen)}"})
    other.script = lambda request: (
        len(other.seen) > 8 and request.path.endswith("=1") and (status, {})
    )
    assert_same(tensorlift.load(url, **SMALL), large_state())
    assert len(server.seen) == 2
    assert not clock.pauses


def test_a_renewal_that_leads_to_another_version_is_an_error(server, other):
    url = redirect(server, other, WRITERS["safetensors"]({"w": noise(MIB, seed=1)}))
    with tensorlift.safe_open(url) as file:
        other.files["/new"] = WRITERS["safetensors"]({"w": noise(MIB, seed=2)})
        del other.files["/blob"]
        server.script = lambda _: (302, {"Location": f"{other.url}/new"})
        with pytest.raises(tensorlift.CorruptError, match="changed"):
            file.get_tensor("w")


def test_access_that_is_withdrawn_fails_at_once(server, other, clock):
    with tensorlift.safe_open(redirect(server, other)) as file:
        other.script = lambda _: (403, {})
        with pytest.raises(PermissionError):
            file.get_tensor("b")
    assert not clock.pauses


@pytest.mark.parametrize("location", ["/model.pt", "file:///model.pt"])
def test_a_redirect_that_leads_nowhere(server, location):
    server.script = lambda _: (302, {"Location": location})
    with pytest.raises(tensorlift.UnsupportedError, match="redirects"):
        tensorlift.load(f"{server.url}/model.pt")
    assert len(server.seen) <= 11


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # aiohttp's, for `auth`.
@pytest.mark.parametrize("way", ["headers", "auth", "session headers", "session auth", "url"])
def test_credentials_stay_with_their_origin(server, other, way):
    import aiohttp

    url = redirect(server, other, saved(1))
    away = server.script
    server.script = lambda request: (
        (302, {"Location": f"{server.url}/next"}) if request.path == "/model.pt" else away(request)
    )
    options = {"headers": {"authorization": "Basic dTpw", "Cookie": "session=1"}}
    if way.endswith("auth"):
        options = {"auth": aiohttp.BasicAuth("u", "p")}
    if way.startswith("session"):
        options = {"client_kwargs": options}
    if way == "url":
        url, options = url.replace("://", "://u:p@"), None
    assert tensorlift.load(url, storage_options=options) == 1
    assert targets(server) == ["/model.pt", "/next"]
    assert sent(server, "Authorization") == {"Basic dTpw"}
    assert sent(other, "Authorization") == sent(other, "Cookie") == {None}


def put_shards(server, folder):
    state = sample_state()
    files = {name: f"{index % 2}.bin" for index, name in enumerate(state)}
    for file in set(files.values()):
        server.files[f"{folder}/{file}"] = saved({n: state[n] for n in state if files[n] == file})
    index = f"{folder}/pytorch_model.bin.index.json"
    server.files[index] = json.dumps({"weight_map": files}).encode()
    return server.url + index


def test_shards_get_the_query_of_their_index(server):
    assert_same(tensorlift.load(f"{put_shards(server, '/a')}?{SIGNED}&p=/b"), sample_state())
    assert {target.partition("?")[2] for target in targets(server)} == {f"{SIGNED}&p=/b"}


def test_public_shards_beside_an_index_with_a_signature_of_its_own(server):
    server.script = lambda request: ".bin?" in request.path and (403, {})
    assert_same(tensorlift.load(f"{put_shards(server, '/a')}?{SIGNED}"), sample_state())


def test_proxy_variables(server, other, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login u password p")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server.files["/model.pt"], other.files["/model.pt"] = saved("direct"), saved("proxied")
    url = f"{server.url}/model.pt?{SIGNED}"
    monkeypatch.setenv("http_proxy", other.url.replace("://", "://u:p@"))
    options = {"headers": {"Authorization": "Bearer key"}}
    assert tensorlift.load(url, storage_options=options) == "proxied"
    assert set(targets(other)) == {url}
    assert sent(other, "Proxy-Authorization") == {"Basic dTpw"}
    assert tensorlift.load(url, storage_options={"client_kwargs": {"trust_env": False}}) == "direct"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert tensorlift.load(url) == "direct"


def test_a_tunnel_is_not_asked_for_with_the_credentials_of_the_server(
    server, other, monkeypatch, clock
):
    monkeypatch.setenv("https_proxy", other.url)
    other.script = lambda _: (407, {})
    options = {"client_kwargs": {"headers": {"Authorization": "Bearer key"}}}
    with pytest.raises(PermissionError, match="407"):
        tensorlift.load(f"{server.url.replace('http', 'https')}/m.pt", storage_options=options)
    assert sent(other, "Authorization") == sent(other, "Proxy-Authorization") == {None}


def test_the_hub_is_asked_once_and_the_file_is_fetched_once(server, other, monkeypatch):
    pytest.importorskip("huggingface_hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    # Or the library would fetch a list from the real hub, whatever the endpoint.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    state = {f"w{i}": noise(MIB, seed=i) for i in range(4)}
    data = WRITERS["safetensors"](state)
    redirect(server, other, data)
    resolve = server.script
    tree = [{"type": "file", "path": "model.safetensors", "size": len(data), "oid": "1"}]

    def hub(request):
        if "/resolve/" in request.path:
            return resolve(request)
        return 200, {}, json.dumps(tree if "/tree/" in request.path else {"id": "a/b"}).encode()

    server.script = hub
    options = {"endpoint": server.url, "token": "hf_key"}
    assert_same(tensorlift.load("hf://a/b", storage_options=options), state)
    resolved = [headers for target, headers in server.seen if "/resolve/" in target]
    assert [headers["Authorization"] for headers in resolved] == ["Bearer hf_key"]
    assert sent(other, "Authorization") == {None}
    assert sum(other.sizes) < 1.01 * len(data)
    with pytest.raises(FileNotFoundError, match="absent"):
        tensorlift.load("hf://a/b/absent.pt", storage_options=options)


def test_a_buffered_file_system_does_not_read_ahead():
    fsspec = pytest.importorskip("fsspec")
    data, fetched = saved(large_state()), []

    class File(fsspec.spec.AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append(len(data[start:end]))
            return data[start:end]

    class Buffered(fsspec.AbstractFileSystem):
        def info(self, path):
            return {"type": "file", "size": len(data)}

        def _open(self, path, **options):
            return File(self, path, **options)

    fsspec.register_implementation("buffered", Buffered, clobber=True)
    assert_same(tensorlift.load("buffered://model.pt"), large_state())
    assert sum(fetched) < len(data) + MIB // 4


def test_a_malformed_redirect_is_named(server):
    server.script = lambda _: (302, {"Location": "http://127.0.0.1:99999/model.pt"})
    with pytest.raises(tensorlift.UnsupportedError, match="redirects to a malformed URL"):
        tensorlift.load(f"{server.url}/model.pt")


@pytest.mark.parametrize("spell", [Path, os.fsencode, " {}".format, "simplecache::{}".format])
def test_a_url_that_is_taken_for_a_path_keeps_its_secrets(server, spell):
    url = server.url.replace("//", "//user:secret@") + "/model.pt?signature=secret"
    with pytest.raises(FileNotFoundError, match="looks like a URL") as caught:
        tensorlift.load(spell(url))
    assert "secret" not in f"{caught.value!r} {run_cli('inspect', url, status=1)}"
