"""A small lakeFS in memory. Every request and reply is checked against lakeFS's published API."""

import base64
import email
import json
import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlsplit

from jsonschema import Draft4Validator

_JSON = "application/json"
_LOGIN = "Basic " + base64.b64encode(b"dummy-id:dummy-secret").decode()


@dataclass
class Commit:
    files: dict
    parent: str | None
    metadata: dict


class StandIn:
    def __init__(self, api):
        self.api, self.faults, self.calls = api, [], []
        self.commits = {"c0": Commit({}, None, {})}
        self.branches, self.staged = {"main": "c0"}, {}
        # The number of the call whose work is done, but whose answer is an error.
        self.spoil = None

    def files(self, ref="main"):
        return self.staged.get(ref, self.commits[self.branches.get(ref, ref)].files)

    def log(self):
        found, commit = [], self.commits[self.branches["main"]]
        while commit.parent:
            found, commit = [commit.metadata, *found], self.commits[commit.parent]
        return found

    def __call__(self, request, body):
        try:
            return self._answer(request, body)
        except Exception as error:
            self.faults.append(error)
            return 418, {}, b""

    def _answer(self, request, body):
        url, method = urlsplit(request.path), request.command.lower()
        ((route, match),) = [
            (route, match)
            for path, route in self.api["paths"].items()
            if method in route
            and (match := re.fullmatch("/api/v1" + re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", path), url.path))
        ]
        operation = route[method]
        given = {name: unquote(value) for name, value in match.groupdict().items()}
        given |= parse_qsl(url.query)
        self._check_parameters([*route.get("parameters", []), *operation.get("parameters", [])], given)
        if body:
            given["body"] = self._read(operation["requestBody"], request.headers, body)
        else:
            assert not operation.get("requestBody", {}).get("required")
        self.calls.append(operation["operationId"])
        if request.headers["Authorization"] != _LOGIN:
            status, content = 401, {"message": "unknown key"}
        elif given.pop("repository") != "atlas":
            status, content = 404, {"message": "no such repository"}
        else:
            status, content = getattr(self, re.sub("[A-Z]", r"_\g<0>", self.calls[-1]).lower())(**given)
        if self.spoil == len(self.calls):
            status, content = 503, {"message": "going down"}
        replies = operation["responses"]
        kinds = self._resolve(replies[status if status < 500 else "default"]).get("content", {})
        if isinstance(content, dict):
            self._validate(content, kinds[_JSON]["schema"])
            return status, {"Content-Type": _JSON}, json.dumps(content).encode()
        assert _JSON not in kinds
        return status, {"Content-Type": next(iter(kinds), "text/plain")}, content

    def _resolve(self, node):
        if "$ref" not in node:
            return node
        _, _, group, name = node["$ref"].split("/")
        return self.api["components"][group][name]

    def _validate(self, value, schema):
        Draft4Validator({"allOf": [schema], "components": self.api["components"]}).validate(value)

    def _check_parameters(self, parameters, given):
        declared = {each["name"]: each for each in map(self._resolve, parameters)}
        assert {name for name, each in declared.items() if each.get("required")} <= set(given)
        for name, value in given.items():
            schema = declared[name]["schema"]
            self._validate(value if schema["type"] == "string" else json.loads(value), schema)

    def _read(self, declared, headers, body):
        schema = declared["content"][headers.get_content_type()]["schema"]
        if headers.get_content_type() == _JSON:
            self._validate(value := json.loads(body), schema)
            assert set(value) <= set(self._resolve(schema)["properties"])
            return value
        form = email.message_from_bytes(f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode() + body)
        (part,) = form.get_payload()
        assert part.get_param("name", header="Content-Disposition") in schema["properties"]
        return part.get_payload(decode=True)

    def _stats(self, path):
        return {"path": path, "path_type": "object", "checksum": "", "physical_address": "", "mtime": 0}

    def _add(self, branch, files, metadata):
        name = f"c{len(self.commits)}"
        self.commits[name] = Commit(files, self.branches[branch], metadata)
        self.branches[branch] = name
        return name

    def list_objects(self, ref, prefix, amount):
        found = [self._stats(path) for path in sorted(self.files(ref)) if path.startswith(prefix)]
        page = {"has_more": False, "next_offset": "", "results": len(found), "max_per_page": int(amount)}
        return 200, {"pagination": page, "results": found}

    def get_object(self, ref, path):
        return 200, self.files(ref)[path]

    def upload_object(self, branch, path, body):
        assert branch != "main"
        self.staged[branch] = {**self.files(branch), path: body}
        return 201, self._stats(path)

    def delete_object(self, branch, path):
        assert branch != "main"
        self.staged[branch] = {name: data for name, data in self.files(branch).items() if name != path}
        return 204, b""

    def get_branch(self, branch):
        if branch not in self.branches:
            return 404, {"message": "no such branch"}
        return 200, {"id": branch, "commit_id": self.branches[branch]}

    def create_branch(self, body):
        assert re.fullmatch(r"\w[-\w]*", body["name"])
        if body["name"] in self.branches:
            return 409, {"message": "the branch exists"}
        self.branches[body["name"]] = self.branches[body["source"]]
        return 201, self.branches[body["name"]].encode()

    def delete_branch(self, branch):
        self.staged.pop(branch, None)
        return (204, b"") if self.branches.pop(branch, None) else (404, {"message": "no such branch"})

    def diff_branch(self, branch, amount):
        changed = dict(self.files(branch).items() ^ self.files(self.branches[branch]).items())
        found = [{"type": "changed", "path": path, "path_type": "object"} for path in changed][: int(amount)]
        page = {"has_more": False, "next_offset": "", "results": len(found), "max_per_page": int(amount)}
        return 200, {"pagination": page, "results": found}

    def commit(self, branch, body):
        parent = self.branches[branch]
        if self.files(branch) == self.files(parent):
            return 400, {"message": "no changes"}
        name = self._add(branch, self.staged.pop(branch), body["metadata"])
        plain = {"committer": "tests", "creation_date": 0, "meta_range_id": ""}
        return 201, {"id": name, "parents": [parent], "message": body["message"], **plain}

    def merge_into_branch(self, body, **refs):
        source, target = self.commits[self.branches[refs["sourceRef"]]], refs["destinationBranch"]
        if target in self.staged:
            return 400, {"message": "uncommitted changes (dirty branch)"}
        base, now = self.commits[source.parent].files, self.files(target)
        merged = {path: data for path, data in now.items() if path in source.files or path not in base}
        merged |= {path: data for path, data in source.files.items() if base.get(path) != data}
        if merged == now:
            return 400, {"message": "no changes"}
        return 200, {"reference": self._add(target, merged, body["metadata"])}
