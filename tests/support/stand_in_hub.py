"""A Hub on loopback that speaks as much of the protocol as huggingface_hub's transfers and Space settings use."""

import base64
import hashlib
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

TOKEN = "hf_standInToken"
READ_TOKEN = "hf_standInReader"
SPACE_TOKEN = "hf_standInForTheSpace"
ROLES = {TOKEN: "write", READ_TOKEN: "read", SPACE_TOKEN: "fineGrained"}
USER = "tester"
HARDWARE = {"cpu-basic": 0, "t4-small": 0.006667, "zero-a10g": 0}  # dollars a minute


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)
    commits: list = field(default_factory=list)  # the names that each added
    earlier: dict = field(default_factory=dict)  # repositories as they were, by commit or tag
    # For a Space:
    secrets: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)
    hardware: str = "cpu-basic"
    sleep_seconds: int | None = None
    stage: str = "RUNNING"
    visits: int = 0

    @property
    def sha(self):
        return hashlib.sha1(b"".join(name.encode() + data for name, data in self.files.copy().items())).hexdigest()

    def replace_files(self, files):
        """As a new commit does: the old one can still be asked for."""
        self.earlier[self.sha] = Repo(self.private, self.files)
        self.files = files


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.large_files = {}, {}
        self.refuse_commits = False
        self.failing = None  # a pattern for the paths that answer 503
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):  # the client gave up, or was killed
            super().handle()

    def log_message(self, *_):
        pass

    def route(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        self.role = signed_in = ROLES.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        writes = self.command in ("POST", "DELETE") and "paths-info" not in path
        if self.server.failing and re.search(self.server.failing, path):
            return self.answer({"error": "Down for maintenance"}, 503)
        if (writes or "whoami" in path) and not signed_in:
            return self.answer({"error": "Invalid credentials"}, 401)
        if writes and self.role == "read":
            return self.answer({"error": "You have read access only"}, 403)
        for pattern, action in ROUTES.items():
            if match := re.fullmatch(pattern, path):
                arguments = match.groupdict()
                if "repo" in arguments:
                    repo = self.server.repos.get(arguments["repo"])
                    if repo is None or (repo.private and not signed_in):
                        return self.answer({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
                    revision = arguments.pop("revision", None)
                    if repo.earlier and revision not in (None, "main", repo.sha):
                        if revision not in repo.earlier:
                            return self.answer({"error": "No revision"}, 404, {"X-Error-Code": "RevisionNotFound"})
                        repo = repo.earlier[revision]
                    self.repo_id, arguments["repo"] = arguments["repo"], repo
                with self.server.lock:
                    return action(self, **arguments)
        return self.answer({"error": f"no route for {path}"}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = route

    def answer(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def create(self):
        request = json.loads(self.body)
        repo_id = f"{request['organization'] or USER}/{request['name']}"
        status = 409 if repo_id in self.server.repos else 200
        self.server.repos.setdefault(repo_id, Repo(request.get("visibility") == "private", {".gitattributes": b""}))
        prefix = {"dataset": "datasets/", "space": "spaces/"}.get(request.get("type"), "")
        self.answer({"url": f"{self.server.url}/{prefix}{repo_id}"}, status)

    def whoami(self):
        self.answer({"name": USER, "auth": {"type": "access_token", "accessToken": {"role": self.role}}})

    def validate_card(self):
        metadata = yaml.safe_load(json.loads(self.body)["content"].split("---")[1])
        valid = re.fullmatch(r"[\w.-]+(/[\w.-]+)?", metadata.get("base_model", "none"))
        self.answer(*(({},) if valid else ({"errors": [{"message": "base_model is not a model id"}]}, 400)))

    def info(self, repo):
        siblings = [{"rfilename": name} for name in repo.files]
        host = f"{self.server.url}/running/{self.repo_id}"
        self.answer({"id": self.repo_id, "private": repo.private, "sha": repo.sha, "siblings": siblings, "host": host})

    def paths_info(self, repo):
        self.tree(repo, parse_qs(self.body.decode())["paths"])

    def tree(self, repo, only=None):
        self.answer(
            [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in repo.files.items()
                if only is None or name in only
            ]
        )

    def no_folder(self, repo):
        self.answer({"error": "Entry not found"}, 404, {"X-Error-Code": "EntryNotFound"})

    def download(self, repo, name):
        headers = {"X-Repo-Commit": repo.sha}
        if name not in repo.files:
            return self.answer({"error": "Entry not found"}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        return self.answer(repo.files[name], 200, headers | {"ETag": hashlib.sha1(repo.files[name]).hexdigest()})

    def preupload(self, repo):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith((".safetensors", ".png", ".zip")) else "regular" for path in paths}
        self.answer({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]})

    def batch(self, repo):
        objects = json.loads(self.body)["objects"]
        for each in objects:
            each["actions"] = {"upload": {"href": f"{self.server.url}/large/{each['oid']}"}}
        self.answer({"objects": objects})

    def upload(self):
        self.server.large_files[hashlib.sha256(self.body).hexdigest()] = self.body
        self.answer({})

    def commit(self, repo):
        if self.server.refuse_commits:
            return self.answer({"error": "Storage is down"}, 500)
        files, added = dict(repo.files), []
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", repo.sha) != repo.sha:
                return self.answer({"error": "A commit has happened since"}, 412)
            if kind == "deletedFile" and files.pop(value["path"], None) is None:
                return self.answer({"error": "A file with this name doesn't exist"}, 404)
            if kind in ("file", "lfsFile"):
                content = (
                    base64.b64decode(value["content"]) if kind == "file" else self.server.large_files[value["oid"]]
                )
                files[value["path"]] = content
                added.append(value["path"])
        repo.files = files
        repo.commits.append(added)
        return self.answer({"commitUrl": f"{self.server.url}/{self.repo_id}/commit/{repo.sha}", "commitOid": repo.sha})

    def squash(self, repo):
        repo.commits = [list(repo.files)]
        self.answer({})

    def offers(self):
        facts = {"cpu": "4 vCPU", "ram": "15 GB", "unitLabel": "minute"}
        self.answer(
            [
                facts | {"name": name, "prettyName": name.upper(), "unitCostUSD": cost, "unitCostMicroUSD": cost * 1e6}
                for name, cost in HARDWARE.items()
            ]
        )

    def runtime(self, repo, action):
        request = json.loads(self.body or "{}")
        repo.hardware = request.get("flavor", repo.hardware)
        repo.sleep_seconds = request.get("sleepTimeSeconds", request.get("seconds", repo.sleep_seconds))
        repo.stage = "PAUSED" if action == "pause" else repo.stage
        hardware = {"current": repo.hardware, "requested": repo.hardware}
        self.answer({"stage": repo.stage, "hardware": hardware, "gcTimeout": repo.sleep_seconds})

    def settings(self, repo, kind):
        values, request = getattr(repo, kind), json.loads(self.body or "{}")
        if self.command == "POST":
            values[request["key"]] = request["value"]
        elif self.command == "DELETE":
            del values[request["key"]]
        self.answer({key: {"value": value} if kind == "variables" else {} for key, value in values.items()})

    def set_visibility(self, repo):
        repo.private = json.loads(self.body)["visibility"] == "private"
        self.answer({})

    def visit(self, repo):
        repo.visits += 1
        self.answer({})


KIND = "(?:models|datasets|spaces)"
REPO = r"(?P<repo>[^/]+/[^/]+)"
ROUTES = {
    "/api/repos/create": Handler.create,
    "/api/validate-yaml": Handler.validate_card,
    "/api/whoami-v2": Handler.whoami,
    "/api/spaces/hardware": Handler.offers,
    rf"/api/spaces/{REPO}/(?P<action>runtime|hardware|sleeptime|pause)": Handler.runtime,
    rf"/api/spaces/{REPO}/(?P<kind>secrets|variables)": Handler.settings,
    rf"/api/models/{REPO}/settings": Handler.set_visibility,
    rf"/running/{REPO}": Handler.visit,
    rf"/api/{KIND}/{REPO}/super-squash/main": Handler.squash,
    rf"/api/{KIND}/{REPO}(?:/revision/(?P<revision>\w+))?": Handler.info,
    rf"/api/(?:models|datasets)/{REPO}/tree/(?P<revision>\w+)/?": Handler.tree,
    rf"/api/datasets/{REPO}/tree/\w+/.+": Handler.no_folder,
    rf"/api/datasets/{REPO}/paths-info/\w+": Handler.paths_info,
    rf"/api/{KIND}/{REPO}/preupload/main": Handler.preupload,
    rf"/api/{KIND}/{REPO}/commit/main": Handler.commit,
    rf"(?:/datasets|/spaces)?/{REPO}\.git/info/lfs/objects/batch": Handler.batch,
    rf"(?:/datasets|/spaces)?/{REPO}/resolve/(?P<revision>\w+)/(?P<name>.+)": Handler.download,
    r"/large/\w+": Handler.upload,
}
