"""A mock Hub on loopback: repositories, branches, tags, pull requests, tokens, LFS uploads and fault injection."""

import base64
import hashlib
import json
import math
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

USER, WRITE_TOKEN, READ_TOKEN = "ada", "write-token", "read-token"
LFS_THRESHOLD_BYTES = 20_000
PART_SIZE_BYTES = 100_000  # a larger LFS file is uploaded in parts
REPO_ID_PATTERN = r"([\w.-]+/[\w.-]+?)"


class HubError(Exception):
    """An HTTP error response."""

    def __init__(self, status_code, error_code=None, **headers):
        self.status_code = status_code
        self.headers = headers | ({"X-Error-Code": error_code} if error_code else {})


@dataclass
class Repository:
    private: bool
    commits: dict = field(default_factory=lambda: {"0" * 40: {}})  # commit hash -> file name -> content
    branches: dict = field(default_factory=lambda: {"main": "0" * 40})  # pull requests are refs/pr/NUMBER
    tags: dict = field(default_factory=dict)
    pull_request_titles: list = field(default_factory=list)

    def resolve_revision(self, revision):
        commit_hash = (self.branches | self.tags).get(revision or "main", revision)
        if commit_hash not in self.commits:
            raise HubError(404, "RevisionNotFound")
        return commit_hash

    def get_files(self, revision="main"):
        return self.commits[self.resolve_revision(revision)]

    def commit(self, files, branch="main"):
        commit_hash = hashlib.sha1(f"{id(self)} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit_hash] = files
        self.branches[branch] = commit_hash
        return commit_hash


class LocalHub(ThreadingHTTPServer):
    """`faults` lists `(request substring, action)` pairs, each of which applies once.

    An action is a status code, a `HubError`, "drop_request" (close the connection without handling the request) or
    "drop_response" (handle it, and close the connection without replying). `chunk` is the LFS part size in bytes.
    """

    def __init__(self, chunk=PART_SIZE_BYTES):
        super().__init__(("127.0.0.1", 0), HubRequestHandler)
        self.part_size = chunk
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.objects, self.parts, self.faults, self.requests = {}, {}, {}, [], []
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()

    def pop_fault_action(self, request):
        for index, (substring, action) in enumerate(self.faults):
            if substring in request:
                del self.faults[index]
                return action
        return None


def compute_object_id(content):
    if len(content) > LFS_THRESHOLD_BYTES:
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class HubRequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def respond(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.query = parse_qs(urlsplit(self.path).query)
        request = f"{self.command} {urlsplit(self.path).path}"
        self.server.requests.append(request)
        action = self.server.pop_fault_action(request)
        if action == "drop_request":
            return
        try:
            if isinstance(action, HubError):
                raise action
            if isinstance(action, int):
                raise HubError(action, **{"Retry-After": "0"})
            content, headers = self.dispatch(request.replace("HEAD ", "GET "))
            status_code = 200
        except HubError as error:
            status_code, headers = error.status_code, error.headers
            content = {"error": f"refused with {status_code}"}
        if action == "drop_response":
            return
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status_code)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def dispatch(self, request):
        """Return the content and the headers of the response."""
        for pattern, method in {
            "GET /api/whoami-v2": lambda: {"name": USER},
            "POST /api/repos/create": self.create_repository,
            "POST /api/validate-yaml": dict,
            rf"POST /api/models/{REPO_ID_PATTERN}/preupload/(.+)": self.get_upload_modes,
            rf"POST /api/models/{REPO_ID_PATTERN}/commit/(.+)": self.create_commit,
            rf"POST /api/models/{REPO_ID_PATTERN}/(branch|tag)/(.+)": self.create_ref,
            rf"POST /{REPO_ID_PATTERN}\.git/info/lfs/objects/batch": self.get_lfs_actions,
            r"PUT /lfs/(\w+)/(\d+)": self.put_part,
            r"POST /lfs/(\w+)": self.join_parts,
            rf"GET /api/models/{REPO_ID_PATTERN}/refs": self.list_refs,
            rf"GET /api/models/{REPO_ID_PATTERN}/discussions": self.list_pull_requests,
            rf"GET /api/models/{REPO_ID_PATTERN}/tree/([^/]+)(?:/(.+))?": self.list_tree,
            rf"GET /api/models/{REPO_ID_PATTERN}(?:/revision/(.+))?": self.get_model_info,
            rf"GET /{REPO_ID_PATTERN}/resolve/([^/]+)/(.+)": self.download_file,
        }.items():
            if match := re.fullmatch(pattern, request):
                result = method(*(part and unquote(part) for part in match.groups()))
                return result if isinstance(result, tuple) else ({} if result is None else result, {})
        raise HubError(404)

    def require_write_access(self, repo_id):
        if self.token != WRITE_TOKEN or not repo_id.startswith(f"{USER}/"):
            raise HubError(403 if self.token in (READ_TOKEN, WRITE_TOKEN) else 401)

    def get_repository(self, repo_id, write=False):
        if write:
            self.require_write_access(repo_id)
        repository = self.server.repos.get(repo_id)
        if repository is None or (repository.private and self.token not in (READ_TOKEN, WRITE_TOKEN)):
            raise HubError(404, "RepoNotFound")
        return repository

    def create_repository(self):
        payload = json.loads(self.body)
        repo_id = f"{payload['organization'] or USER}/{payload['name']}"
        self.require_write_access(repo_id)
        self.server.repos.setdefault(repo_id, Repository(payload.get("visibility") == "private"))
        return {"url": f"{self.server.url}/{repo_id}"}

    def get_upload_modes(self, repo_id, revision):
        existing_files = self.get_repository(repo_id, write=True).get_files(revision)
        entries = []
        for file in json.loads(self.body)["files"]:
            mode = "lfs" if file["size"] > LFS_THRESHOLD_BYTES else "regular"
            entry = {"path": file["path"], "uploadMode": mode, "shouldIgnore": False}
            if file["path"] in existing_files:
                entry["oid"] = compute_object_id(existing_files[file["path"]])
            entries.append(entry)
        return {"files": entries}

    def get_lfs_actions(self, repo_id):
        self.get_repository(repo_id, write=True)
        lfs_objects = json.loads(self.body)["objects"]
        for lfs_object in lfs_objects:
            if lfs_object["oid"] in self.server.objects:
                continue
            url = f"{self.server.url}/lfs/{lfs_object['oid']}"
            part_count = math.ceil(lfs_object["size"] / self.server.part_size)
            part_urls = {str(number): f"{url}/{number}" for number in range(1, part_count + 1)}
            multipart_action = {"href": url, "header": {"chunk_size": str(self.server.part_size), **part_urls}}
            lfs_object["actions"] = {"upload": multipart_action if part_count > 1 else {"href": f"{url}/0"}}
        return {"objects": lfs_objects}

    def put_part(self, digest, number):
        self.server.parts.setdefault(digest, {})[int(number)] = self.body
        if number == "0":  # a single-part upload
            self.join_parts(digest)
        return {}, {"ETag": number}

    def join_parts(self, digest):
        content = b"".join(part for _, part in sorted(self.server.parts.pop(digest).items()))
        if hashlib.sha256(content).hexdigest() != digest:
            raise HubError(400)
        self.server.objects[digest] = content

    def create_commit(self, repo_id, branch):
        repository = self.get_repository(repo_id, write=True)
        files = dict(repository.get_files(branch))
        (_, header), *operations = (json.loads(line).values() for line in self.body.splitlines())
        if header.get("parentCommit") not in (None, repository.resolve_revision(branch)):
            raise HubError(412)
        for kind, operation in operations:
            if kind == "deletedFile":
                del files[operation["path"]]
            elif kind == "lfsFile":
                files[operation["path"]] = self.server.objects[operation["oid"]]
            else:
                files[operation["path"]] = base64.b64decode(operation["content"])
        response = {}
        if "create_pr" in self.query:
            repository.pull_request_titles.append(header["summary"])
            number = len(repository.pull_request_titles)
            branch = f"refs/pr/{number}"
            response["pullRequestUrl"] = f"{self.server.url}/{repo_id}/discussions/{number}"
        commit_hash = repository.commit(files, branch)
        return response | {"commitOid": commit_hash, "commitUrl": f"{self.server.url}/{repo_id}/commit/{commit_hash}"}

    def create_ref(self, repo_id, kind, path_argument):
        """`path_argument` is a branch's name, or a tag's revision."""
        repository = self.get_repository(repo_id, write=True)
        if kind == "tag":
            refs, name, revision = repository.tags, json.loads(self.body)["tag"], path_argument
        else:
            refs, name, revision = repository.branches, path_argument, "main"
        if name in refs:
            raise HubError(409)
        refs[name] = repository.resolve_revision(revision)

    def list_refs(self, repo_id):
        repository = self.get_repository(repo_id)
        refs_by_kind = {"branches": repository.branches, "tags": repository.tags, "converts": {}}
        return {
            kind: [{"name": name, "ref": name, "targetCommit": commit_hash} for name, commit_hash in refs.items()]
            for kind, refs in refs_by_kind.items()
        }

    def list_pull_requests(self, repo_id):
        common_fields = {
            "author": {"name": USER},
            "createdAt": "2025-01-01T00:00:00.000Z",
            "status": "open",
            "repo": {"name": repo_id, "type": "model"},
            "isPullRequest": True,
        }
        titles = self.get_repository(repo_id).pull_request_titles
        discussions = [{"num": number, "title": title, **common_fields} for number, title in enumerate(titles, 1)]
        return {"count": len(discussions), "start": 0, "discussions": discussions}

    def get_model_info(self, repo_id, revision):
        repository = self.get_repository(repo_id)
        siblings = [{"rfilename": name} for name in repository.get_files(revision)]
        commit_hash = repository.resolve_revision(revision)
        return {"id": repo_id, "sha": commit_hash, "private": repository.private, "siblings": siblings}

    def list_tree(self, repo_id, revision, subdirectory):
        files = self.get_repository(repo_id).get_files(revision)
        if subdirectory:
            raise HubError(404, "EntryNotFound")
        return [
            {"type": "file", "path": path, "size": len(content), "oid": compute_object_id(content)}
            for path, content in files.items()
        ]

    def download_file(self, repo_id, revision, path):
        repository = self.get_repository(repo_id)
        headers = {"X-Repo-Commit": repository.resolve_revision(revision)}
        content = repository.get_files(revision).get(path)
        if content is None:
            raise HubError(404, "EntryNotFound", **headers)
        return content, headers | {"ETag": f'"{compute_object_id(content)}"'}
