"""Index pages and URLs, and servers that answer otherwise than they were asked."""

import html
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vstore
from vstore.storage.files import byte_source
from vstore.storage.files.web import paths_below
from vstore.storage.location import Location

PAGE = "https://data.example/radar%20x/2020/"
NAMES = st.text("aü日 %2F#?&+;:\"'<.\\", min_size=1).filter(lambda name: name not in (".", ".."))
DATA = bytes(range(100))


@given(st.sets(st.tuples(NAMES, st.sampled_from(["", "/"])).map("".join)), st.data())
def test_an_index_gives_the_names_below_it(names, data):
    starts = st.sampled_from(["", "./", "../2020/", "/radar x/2020/", PAGE])
    links = [data.draw(starts) + quote(name) for name in names]
    links += ["../", "?C=M;O=A", "#top", "/radar%20x/2020b/a.nc", "%2E%2E/a.nc", "mailto:a@b"]
    links += ["https://mirror.example/radar%20x/2020/a.nc", "a.nc?view=1", "http://[", "a//b.nc"]
    page = "".join(f"<A class=x HREF='{html.escape(link)}'>short..&gt;</A>" for link in links)
    assert paths_below(page, PAGE) - {"a/b.nc"} == names


@given(st.text('<>!-[a "'), st.lists(st.text(alphabet="/.%2eEFf?#:a\\")))
def test_no_page_leads_out_of_its_folder(text, links):
    page = "".join(f'<a href="{link}">' for link in links) + text
    for path in paths_below(page, PAGE):
        assert {"", ".", ".."}.isdisjoint(path.removesuffix("/").split("/"))


@given(st.lists(NAMES.filter(lambda name: not name.startswith("index.")), max_size=3))
def test_a_location_survives_its_url(names):
    location = Location("https", "/".join(names), "data.example:8443")
    assert Location.parse(str(location)) == location


@pytest.mark.parametrize("url", ["https://me:hush@a.example/d", "https://a.example/d.nc?sig=hush"])
def test_a_url_with_a_secret_is_refused_and_not_repeated(url):
    with pytest.raises(vstore.UsageError, match="netrc") as refusal:
        Location.parse(url)
    assert "hush" not in str(refusal.value)


@pytest.fixture
def answers(monkeypatch):
    """A server that gives these answers in turn, and a file on it as it was indexed."""
    queue = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = queue.pop(0)
            self.send_response_only(status)
            usual = {"ETag": '"1"', "Content-Length": len(body)}
            for name, value in (usual | headers).items():
                if value:
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

    monkeypatch.setenv("VSTORE_RETRY_SECONDS", "20")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        source = byte_source(Location.parse(f"http://127.0.0.1:{server.server_port}/in"))
        queue.append((200, {}, DATA))
        file = source.stat("a.nc")

        def read(*given):
            queue.extend(given)
            return source.read_ranges([(file, [(10, 5)])])

        yield read, source, queue
        server.shutdown()


def part(**headers):
    return 206, {"Content-Range": "bytes 10-14/100"} | headers, DATA[10:15]


def test_passing_faults_and_redirects_are_outlasted(answers):
    cut = 206, {"Content-Range": "bytes 10-14/100", "Content-Length": 5}, DATA[10:12]
    moved = 302, {"Location": "/mirror/a.nc"}, b""
    assert answers[0]((503, {}, b""), cut, moved, part()) == [DATA[10:15]]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (part(ETag='"2"'), "has changed"),
        (part(**{"Last-Modified": "Mon, 03 Feb 2020 04:05:06 GMT"}), "has changed"),
        (part(**{"Content-Range": "bytes 10-14/101"}), "has changed"),
        ((416, {}, b""), "has changed"),
        (part(**{"Content-Range": "bytes 0-4/100"}), "does not serve byte ranges"),
        ((200, {}, DATA), "does not serve byte ranges"),
        (part(ETag=""), "neither an ETag nor a date"),
        ((200, {"ETag": "", "Content-Type": "text/html"}, b"Log in"), "a web page in place of"),
    ],
)
def test_no_other_bytes_are_served(answers, answer, message):
    with pytest.raises(vstore.VstoreError, match=message):
        answers[0](answer)


def test_a_server_without_ranges_is_refused_even_for_a_whole_file(answers):
    _, source, queue = answers
    queue += [(200, {}, DATA), (200, {"Accept-Ranges": "bytes"}, DATA), (200, {}, DATA)]
    file = source.stat("a.nc")
    assert source.read(file) == DATA
    with pytest.raises(vstore.VstoreError, match="does not serve byte ranges"):
        source.read(file)


@pytest.mark.parametrize("head", [(405, {}, b""), (200, {"Content-Length": ""}, b"")])
def test_a_server_that_tells_no_size_for_head_is_asked_for_a_byte(answers, head):
    _, source, queue = answers
    queue += [head, (206, {"Content-Range": "bytes 0-0/100"}, DATA[:1])]
    assert source.stat("a.nc").size == 100
