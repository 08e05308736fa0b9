"""Outages, busy servers, Ctrl-C, and what an error may show."""

import itertools
import os
import random
import signal
import socket
import traceback

import pytest
from support.assemble import saved
from support.common import MIB, large_state, noise, run_forked
from support.compare import assert_same

import tensorlift
from tensorlift._io.sources import name_of

DATE = "Wed, 21 Oct 2015 07:28:00 GMT"


@pytest.fixture(params=["http", "s3"])
def load(request, server, monkeypatch):
    url, options = f"{server.url}/bucket/model.pt", None
    if request.param == "s3":
        s3fs = pytest.importorskip("s3fs")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)  # Their pauses are in real time.
        monkeypatch.setattr(s3fs.core, "S3_RETRYABLE_ERRORS", ())
        url, options = "s3://bucket/model.pt", {"anon": True, "endpoint_url": server.url}
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
    server.files["/bucket/model.pt"] = saved(large_state())
    return lambda: tensorlift.load(url, storage_options=options)


@pytest.mark.parametrize("reply", [(503, {}), "drop"], ids=["busy", "gone"])
@pytest.mark.parametrize("after", [0, 5], ids=["at the start", "midway"])
def test_an_outage_is_outlasted(server, load, clock, reply, after):
    server.script = lambda _: len(server.seen) > after and clock.seconds < 30 and reply
    assert_same(load(), large_state())
    assert clock.seconds >= 30


@pytest.mark.parametrize("seed", range(3))
def test_random_faults(server, other, clock, seed):
    chance = random.Random(seed)
    faults = ["drop", (500, {}), (429, {"Retry-After": "soon"}), (206, {}, b"x")] + [None] * 12
    other.files["/blob"] = saved(large_state())
    other.script = lambda _: chance.choice(faults)
    server.script = lambda _: chance.choice(faults) or (302, {"Location": f"{other.url}/blob"})
    assert_same(tensorlift.load(f"{server.url}/m.pt", host_budget="2MiB"), large_state())
    assert clock.pauses


@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": "120"},
        {"Retry-After": DATE.replace(":28:", ":30:"), "Date": DATE},
        {"RateLimit": '"resolvers";r=0;t=120'},
    ],
    ids=["seconds", "date", "the hub's"],
)
def test_a_server_that_asks_for_a_wait_gets_it(server, load, clock, headers):
    server.script = lambda _: len(server.seen) == 1 and (429, headers)
    assert_same(load(), large_state())
    assert clock.pauses == [120]


def test_a_wait_of_hours_is_an_error(server, load, clock):
    server.script = lambda _: (503, {"Retry-After": "7200"})
    with pytest.raises(OSError, match="7200 s"):
        load()
    assert not clock.pauses


@pytest.mark.parametrize(
    ("status", "raised"),
    [
        (404, FileNotFoundError),
        (401, PermissionError),
        (403, PermissionError),
        (400, (tensorlift.UnsupportedError, OSError)),
    ],
)
def test_a_refusal_is_not_tried_again(server, load, clock, status, raised):
    server.script = lambda _: (status, {})
    with pytest.raises(raised):
        load()
    assert not clock.pauses


@pytest.mark.parametrize("stage", ["opening", "headers", "data"])
@pytest.mark.parametrize(
    "reply", [(503, {"Retry-After": "500"}), "silence"], ids=["a pause", "a silent server"]
)
def test_ctrl_c_ends_a_wait(server, stage, reply):
    """Either wait is longer than `run_forked` lets a child live."""
    server.files["/m.pt"] = saved([noise(MIB // 2, seed=seed) for seed in range(8)])
    reader, writer = os.pipe()
    stalled = itertools.count()

    def stall(request):
        start, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        is_header = last - start == 255 and start > MIB
        if not {"opening": True, "headers": is_header, "data": last - start > MIB}[stage]:
            return None
        if next(stalled) == 0:
            os.kill(int(os.read(reader, 32)), signal.SIGINT)
        # A body that never comes.
        whole = len(server.files["/m.pt"])
        silence = {"Content-Length": last - start + 1, "ETag": etag}
        silence["Content-Range"] = f"bytes {start}-{last}/{whole}"
        return (206, silence) if reply == "silence" else reply

    def interrupted():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.write(writer, b"%d" % os.getpid())
        with pytest.raises(KeyboardInterrupt):
            tensorlift.load(f"{server.url}/m.pt", storage_options={"timeout": 1000})

    etag, server.script = server.etag("/m.pt"), stall
    try:
        run_forked(interrupted)
    finally:
        os.close(reader)
        os.close(writer)


def shown(error):
    """Also the links of its chain that a traceback leaves out, but a logger may not."""
    texts = traceback.format_exception_only(error)
    for link in (error.__cause__, error.__context__):
        texts += [] if link is None else [shown(link)]
    return "".join(texts) + repr(error)


@pytest.mark.parametrize(
    "reply",
    [
        (403, {}),
        (404, {}),
        (503, {}),
        (302, {"Location": "/again?sig=hush3"}),
        (302, {"Location": "http://u:hush3@127.0.0.1:hush4/?sig=hush5"}),
        (200, {"Content-Length": "many"}),
        (200, {}, b"This is no checkpoint."),
        "drop",
    ],
    ids=str,
)
@pytest.mark.parametrize("user", ["hush1@", "me:hush1@", "me:hush1/x@"])
def test_no_credential_reaches_a_message(server, clock, recwarn, reply, user):
    server.script = lambda _: reply
    url = f"{server.url.replace('://', '://' + user)}/model.pt?token=hush2#hush6"
    with pytest.raises((OSError, ValueError, tensorlift.Error), match=r"model\.pt") as caught:
        tensorlift.load(url)
    assert "hush" not in shown(caught.value) + "".join(str(each.message) for each in recwarn)
    assert name_of(url) == f"{server.url}/model.pt"  # What --report and a progress bar show.


@pytest.mark.parametrize("raised", [FileNotFoundError, PermissionError, ValueError, OSError])
@pytest.mark.parametrize("place", ["__init__", "info", "cat_file"])
def test_the_errors_of_any_file_system_are_redacted(clock, raised, place):
    fsspec = pytest.importorskip("fsspec")
    url = "leaky://me:hush1@host/model.pt?token=hush2"

    def fail(*_, **__):
        raise raised(f"no luck at {url} with the password hush1") from KeyError(url)

    methods = {"info": lambda *_: {"type": "file", "size": 99}, place: fail}
    leaky = type("Leaky", (fsspec.AbstractFileSystem,), methods)
    fsspec.register_implementation("leaky", leaky, clobber=True)
    with pytest.raises((raised, tensorlift.UnsupportedError), match="no luck") as caught:
        tensorlift.load(url)
    assert "hush" not in shown(caught.value)


@pytest.mark.parametrize(
    "url", ["hf://a/b@main/m.pt", "s3://bucket/a#1.pt", "http://[::1]:80/a@b", "http://h:80/a@b"]
)
def test_a_name_without_credentials_stays_whole(url):
    assert name_of(url) == url


@pytest.mark.usefixtures("server", "clock")
def test_a_mistyped_host_gets_only_a_few_tries(monkeypatch):
    def unknown(*_args, **_options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(OSError, match="after 5 attempts"):
        tensorlift.load("http://mistyped.invalid/model.pt")
