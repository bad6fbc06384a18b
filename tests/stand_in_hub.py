"""A Hub on loopback that speaks as much of the protocol as huggingface_hub's uploads and downloads use."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

TOKEN = "hf_standInToken"
USER = "tester"


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)

    @property
    def sha(self):
        return hashlib.sha1(b"".join(self.files.values())).hexdigest()


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.large_files = {}, {}
        self.refuse_commits = False
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def route(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        signed_in = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if self.command == "POST" and "paths-info" not in path and not signed_in:
            return self.answer({"error": "Invalid credentials"}, 401)
        for pattern, action in ROUTES.items():
            if match := re.fullmatch(pattern, path):
                arguments = match.groupdict()
                if "repo" in arguments:
                    repo = self.server.repos.get(arguments["repo"])
                    if repo is None or (repo.private and not signed_in):
                        return self.answer({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
                    self.repo_id, arguments["repo"] = arguments["repo"], repo
                return action(self, **arguments)
        return self.answer({"error": f"no route for {path}"}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = route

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
        self.server.repos.setdefault(repo_id, Repo(request.get("visibility") == "private"))
        self.answer({"url": f"{self.server.url}/{repo_id}"}, status)

    def validate_card(self):
        metadata = yaml.safe_load(json.loads(self.body)["content"].split("---")[1])
        valid = re.fullmatch(r"[\w.-]+(/[\w.-]+)?", metadata.get("base_model", "none"))
        self.answer(*(({},) if valid else ({"errors": [{"message": "base_model is not a model id"}]}, 400)))

    def info(self, repo):
        siblings = [{"rfilename": name} for name in repo.files]
        self.answer({"id": self.repo_id, "private": repo.private, "sha": repo.sha, "siblings": siblings})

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
        modes = {path: "lfs" if path.endswith((".safetensors", ".png")) else "regular" for path in paths}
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
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                repo.files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                repo.files[value["path"]] = self.server.large_files[value["oid"]]
        return self.answer({"commitUrl": f"{self.server.url}/{self.repo_id}/commit/{repo.sha}", "commitOid": repo.sha})


REPO = r"(?P<repo>[^/]+/[^/]+)"
ROUTES = {
    "/api/repos/create": Handler.create,
    "/api/validate-yaml": Handler.validate_card,
    rf"/api/(?:models|datasets)/{REPO}(?:/revision/\w+)?": Handler.info,
    rf"/api/(?:models|datasets)/{REPO}/tree/\w+/?": Handler.tree,
    rf"/api/datasets/{REPO}/tree/\w+/.+": Handler.no_folder,
    rf"/api/datasets/{REPO}/paths-info/\w+": Handler.paths_info,
    rf"/api/models/{REPO}/preupload/main": Handler.preupload,
    rf"/api/models/{REPO}/commit/main": Handler.commit,
    rf"/{REPO}\.git/info/lfs/objects/batch": Handler.batch,
    rf"(?:/datasets)?/{REPO}/resolve/\w+/(?P<name>.+)": Handler.download,
    r"/large/\w+": Handler.upload,
}
