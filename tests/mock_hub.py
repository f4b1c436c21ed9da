"""As much of the Hub's HTTP interface as uploading and downloading need, on loopback."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_mock"
COMMIT = "c0ffee".ljust(40, "0")


class Handler(BaseHTTPRequestHandler):
    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = f"http://{self.headers['Host']}"
        if self.path == "/api/validate-yaml":
            return self.reply({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({}, 401)
        if self.path == "/api/repos/create":
            repo = "{organization}/{name}".format(**json.loads(body))
            self.server.repos.setdefault(repo, {})
            return self.reply({"url": f"{url}/{repo}"})
        repo, action = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)", self.path).groups()
        if action == "preupload":
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [file | plain for file in json.loads(body)["files"]]})
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                self.server.repos[repo][line["value"]["path"]] = base64.b64decode(
                    line["value"]["content"]
                )
        return self.reply({"commitUrl": f"{url}/{repo}/commit/{COMMIT}", "commitOid": COMMIT})

    def do_GET(self):
        pattern = r"(?:/api/models)?/([^/]+/[^/?]+)(?:/(\w+)/([^/?]+)/?([^?]*))?"
        repo, action, revision, name = re.match(pattern, self.path).groups()
        files = self.server.repos.get(repo)
        if files is None or self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        if revision not in (None, "main", COMMIT):
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        digests = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if action == "resolve":
            return self.reply(files[name], ETag=f'"{digests[name]}"', X_Repo_Commit=COMMIT)
        if action == "tree":
            entries = [{"path": p, "size": len(files[p]), "oid": oid} for p, oid in digests.items()]
            return self.reply([entry | {"type": "file"} for entry in entries])
        return self.reply(
            {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": p} for p in files]}
        )

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
