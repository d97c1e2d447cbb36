"""`export --push` through the real client, against a stand-in for the hub on the loopback interface."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants


class Hub(BaseHTTPRequestHandler):
    """Repositories, the pre-upload question, Git LFS's batch API, and commits as lines of JSON."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = self.route(self.path.partition("?")[0], body, self.server)
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *arguments):
        pass

    def route(self, path, body, hub):
        if path.startswith("/objects/"):
            hub.objects[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if self.headers.get("Authorization") != "Bearer test-token":
            return 401, {"error": "Invalid credentials"}
        if path == "/api/repos/create":
            if hub.private is not None:
                return 409, {"error": "You already created this model repo"}
            asked = json.loads(body)  # Older clients say `private`.
            hub.private = asked["visibility"] == "private" if "visibility" in asked else asked["private"]
            return 200, {"url": f"{hub.url}/me/model"}
        if path == "/api/models/me/model":
            return 200, {"id": "me/model", "private": hub.private, "siblings": [{"rfilename": f} for f in hub.files]}
        if path == "/api/models/me/model/preupload/main":
            modes = {f["path"]: "lfs" if "safetensors" in f["path"] else "regular" for f in json.loads(body)["files"]}
            return 200, {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
        if path == "/me/model.git/info/lfs/objects/batch":
            wanted = json.loads(body)["objects"]
            links = [{"actions": {"upload": {"href": f"{hub.url}/objects/{each['oid']}"}}, **each} for each in wanted]
            return 200, {"transfer": "basic", "objects": links}
        if path == "/api/models/me/model/commit/main":
            return (400, {"error": "Storage is full"}) if hub.is_full else self.commit(body, hub)
        return (200, {}) if path == "/api/validate-yaml" else (404, {"error": path})

    def commit(self, body, hub):
        for line in map(json.loads, body.splitlines()):
            match line["key"], line["value"]:
                case "header", {"summary": summary}:
                    hub.messages.append(summary)
                case "file", {"path": path, "content": content}:
                    hub.files[path] = base64.b64decode(content)
                case "lfsFile", {"path": path, "oid": oid}:
                    hub.files[path] = hub.objects[oid]
                case "deletedFile", {"path": path}:
                    del hub.files[path]
        return 200, {"commitUrl": f"{hub.url}/me/model/commit/abc", "commitOid": "abc"}


@pytest.fixture
def hub(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    url = f"http://127.0.0.1:{server.server_port}"
    vars(server).update(url=url, private=None, files={}, objects={}, messages=[], is_full=False)
    for name, value in {"ENDPOINT": url, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", "test-token")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("flags", [[], ["--public"]])
def test_a_push_creates_the_repository_private_unless_asked(imported, hub, cli, tmp_path, flags):
    status, out, _ = cli("export", imported[2], tmp_path, "--push", "me/model", "--message", "First $try", *flags)
    assert status == 0 and f"{hub.url}/me/model/commit/abc" in out
    assert (hub.private, hub.messages) == (not flags, ["First $try"])
    assert hub.files == {path.name: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_push_from_a_url_replaces_old_weights_and_keeps_other_files(imported, hub, cli, tmp_path):
    hub.private, hub.files = True, {"model-00001-of-00002.safetensors": b"old", "LICENSE": b"mine"}
    hub.files |= dict.fromkeys(("chat_template.jinja", "additional_chat_templates/tool_use.jinja"), b"old")
    assert cli("export", imported[2], f"memory://{tmp_path.name}", "--push", "me/model")[0] == 0
    assert [name for name in hub.files if "safetensors" in name or "jinja" in name] == ["model.safetensors"]
    assert hub.files["LICENSE"] == b"mine"


def test_nothing_goes_to_a_public_repository_unasked_or_without_a_login(imported, hub, cli, tmp_path, monkeypatch):
    hub.private = False
    status, _, error = cli("export", imported[2], tmp_path, "--push", "me/model")
    assert status == 2 and "exists and is public; add --public" in error
    monkeypatch.setenv("HF_TOKEN", "expired")
    status, _, error = cli("export", imported[2], tmp_path, "--push", "me/model")
    assert status == 2 and "hf auth login" in error
    assert not hub.objects and not list(tmp_path.iterdir())


def test_a_failed_upload_keeps_the_export(imported, hub, cli, tmp_path):
    hub.is_full = True
    status, _, error = cli("export", imported[2], tmp_path, "--push", "me/model")
    assert status == 1 and "Storage is full" in error and (tmp_path / "config.json").exists()
