"""Loopback servers that emulate the Hub and Google Drive for the real clients."""

import base64
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
import requests
from huggingface_hub import constants, file_download, hf_api


class Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        status, headers, content = self.server.create_response(
            self.command, urlsplit(self.path), body
        )
        if isinstance(content, dict | list):
            content = json.dumps(content)
            headers = {"Content-Type": "application/json", **headers}
        content = content.encode() if isinstance(content, str) else content
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop_serving(self):
        self.shutdown()
        self.server_close()


class Hub(Server):
    """`repos` maps a repository's ID and a revision to the commit's hash and files."""

    def __init__(self):
        super().__init__()
        self.repos = {}
        self.private_repo_ids = set()
        self.lfs_objects = {}

    def set_files(self, repo_id, files):
        """Commit `files`, a dict from path to bytes, as the repository's main branch."""
        checksums = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        commit = hashlib.sha1(repr(checksums).encode()).hexdigest()
        revisions = self.repos.setdefault(repo_id, {})
        revisions["main"] = revisions[commit] = (commit, files)
        return commit

    def get_files(self, repo_id):
        return self.repos[repo_id]["main"][1]

    def create_response(self, http_method, url, request_body):
        path = url.path
        if path == "/api/repos/create":
            return self.create_repo(json.loads(request_body))
        if path == "/api/validate-yaml":
            return 200, {}, {}
        if path.endswith("/objects/batch"):
            objects = [
                {**entry, "actions": {"upload": {"href": f"{self.url}/lfs/{entry['oid']}"}}}
                for entry in json.loads(request_body)["objects"]
            ]
            return 200, {}, {"transfer": "basic", "objects": objects}
        if http_method == "PUT":
            self.lfs_objects[path.removeprefix("/lfs/")] = request_body
            return 200, {}, b""
        if match := re.fullmatch(r"/(.+)/resolve/([^/]+)/(.+)", path):
            return self.resolve_file(*match.groups())
        if match := re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/([^/]+)/([^/]+))?", path):
            return self.create_repo_response(*match.groups(), request_body)
        return 404, {}, b""

    def create_repo(self, request):
        repo_id = f"{request['organization']}/{request['name']}"
        if repo_id not in self.repos:  # an existing repository's visibility does not change
            self.set_files(repo_id, {})
            if request.get("private") or request.get("visibility") == "private":
                self.private_repo_ids.add(repo_id)
        return 200, {}, {"url": f"{self.url}/{repo_id}"}

    def create_repo_response(self, repo_id, action_name, revision, request_body):
        commit, files = self.repos[repo_id][revision or "main"]
        match action_name:
            case "tree":
                return 200, {}, [describe_file(path, content) for path, content in files.items()]
            case "paths-info":
                text = request_body.decode()
                paths = (json.loads(text) if text.startswith("{") else parse_qs(text))["paths"]
                return (
                    200,
                    {},
                    [describe_file(path, files[path]) for path in paths if path in files],
                )
            case "preupload":
                entries = [
                    {
                        "path": path,
                        "shouldIgnore": False,
                        "uploadMode": "lfs" if is_lfs_file(path) else "regular",
                    }
                    for path in (entry["path"] for entry in json.loads(request_body)["files"])
                ]
                return 200, {}, {"files": entries}
            case "commit":
                return self.create_commit(repo_id, request_body)
        return 200, {}, {"id": repo_id, "sha": commit, "private": repo_id in self.private_repo_ids}

    def create_commit(self, repo_id, request_body):
        files = dict(self.get_files(repo_id))
        for line in request_body.splitlines()[1:]:
            entry = json.loads(line)["value"]
            if "oid" in entry:
                files[entry["path"]] = self.lfs_objects[entry["oid"]]
            else:
                files[entry["path"]] = base64.b64decode(entry["content"])
        commit = self.set_files(repo_id, files)
        return 200, {}, {"commitUrl": f"{self.url}/{repo_id}/commit/{commit}", "commitOid": commit}

    def resolve_file(self, repo_id, revision, path):
        if repo_id == "lab/gated":
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if match := re.fullmatch(r"lab/status(\d+)", repo_id):
            return int(match[1]), {"Retry-After": "0"}, b""
        if repo_id not in self.repos:
            return 401 if repo_id == "lab/private" else 404, {"X-Error-Code": "RepoNotFound"}, b""
        if revision not in self.repos[repo_id]:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = self.repos[repo_id][revision]
        if path not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        checksum = hashlib.sha256(files[path]).hexdigest()
        return 200, {"X-Repo-Commit": commit, "ETag": checksum}, files[path]


def is_lfs_file(path):
    return path.endswith(".safetensors")


def describe_file(path, file_content):
    entry = {"type": "file", "path": path, "size": len(file_content), "oid": "0"}
    if is_lfs_file(path):
        checksum = hashlib.sha256(file_content).hexdigest()
        entry["lfs"] = {"oid": checksum, "size": len(file_content), "pointerSize": 0}
    return entry


class Drive(Server):
    """Serves `files`, a dict from `run/name` to bytes, as gdown expects a shared folder."""

    def __init__(self):
        super().__init__()
        self.files = {}
        self.fault = None
        self.sent_paths = []

    def create_response(self, http_method, url, request_body):
        def get_file_id(name):
            return hashlib.sha1(name.encode()).hexdigest()

        query = parse_qs(url.query)
        html = {"Content-Type": "text/html"}
        names = {
            get_file_id(name): name for path in self.files for name in (path, path.split("/")[0])
        }
        name = names.get(query["id"][0])
        if url.path == "/embeddedfolderview":
            entries = [n for n in names.values() if n.rpartition("/")[0] == (name or "")]
            page = f"<title>{name or 'shared'}</title>"
            for entry in entries:
                template = "file/d/{}/view" if entry in self.files else "drive/folders/{}"
                link = f"https://drive.google.com/{template.format(get_file_id(entry))}"
                page += f'<a href="{link}">{entry.rpartition("/")[2]}</a>'
            return 200, html, page
        if self.fault == "quota":
            return (
                200,
                html,
                '<p class="uc-error-subcaption">Too many users have downloaded this file</p>',
            )
        if "confirm" not in query:  # a large file first gets a page about virus scans
            action = (
                f"https://drive.usercontent.google.com/download?id={get_file_id(name)}&confirm=t"
            )
            return 200, html, f'<form id="download-form" action="{action}"></form>'
        self.sent_paths.append(name)
        content = (
            b"<html>Quota exceeded</html>" if self.fault == "page as file" else self.files[name]
        )
        headers = {
            "Content-Type": "application/octet-stream",
            "Content-Disposition": 'attachment; filename="x.pth"',
            "Content-Length": len(content),
        }
        return 200, headers, content[: len(content) // 2] if self.fault == "truncated" else content


def limit_to_loopback(monkeypatch):
    """Fail the test, before anything is sent, on a lookup of or a connection to another host."""

    def wrap_function(socket_function, get_host):
        def check_host(*args, **kwargs):
            host = get_host(args)
            if host != "127.0.0.1":
                pytest.fail(f"blocked a request to {host}; expected 127.0.0.1")
            return socket_function(*args, **kwargs)

        return check_host

    monkeypatch.setattr(
        socket, "getaddrinfo", wrap_function(socket.getaddrinfo, lambda args: args[0])
    )
    monkeypatch.setattr(
        socket.socket, "connect", wrap_function(socket.socket.connect, lambda args: args[1][0])
    )
    for name in ("no_proxy", "NO_PROXY"):  # a proxy on this machine would pass the guard
        monkeypatch.setenv(name, "*")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    limit_to_loopback(monkeypatch)
    server = Hub()
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    assert file_download.hf_hub_url("lab/model", "file").startswith(server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # its sockets are not Python's
    monkeypatch.setenv("HF_TOKEN", "hf_for_the_loopback_server")
    yield server
    server.stop_serving()


@pytest.fixture
def drive(monkeypatch):
    """Every request that gdown makes goes to the loopback server."""
    limit_to_loopback(monkeypatch)
    server = Drive()
    send = requests.adapters.HTTPAdapter.send

    def send_to_loopback(http_adapter, request, **options):
        request = request.copy()
        request.url = server.url + request.path_url
        return send(http_adapter, request, **{**options, "proxies": {}})

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send_to_loopback)
    monkeypatch.setattr("random.uniform", lambda *_: 0)  # no pause between retries
    yield server
    server.stop_serving()
