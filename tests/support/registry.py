"""A registry with one image, on loopback. It prints its port."""

import gzip
import hashlib
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

with open(sys.argv[1], "rb") as file:
    tar = file.read()
blobs = {}


def described(data, kind):
    digest = "sha256:" + hashlib.sha256(data).hexdigest()
    blobs[digest] = data
    return {"mediaType": f"application/vnd.docker.{kind}", "size": len(data), "digest": digest}


rootfs = {"type": "layers", "diff_ids": [described(tar, "")["digest"]]}
config = json.dumps({"os": "linux", "architecture": sys.argv[2], "config": {"Entrypoint": ["false"]}, "rootfs": rootfs})
KIND = "application/vnd.docker.distribution.manifest.v2+json"
manifest = {"schemaVersion": 2, "mediaType": KIND, "config": described(config.encode(), "container.image.v1+json")}
manifest = json.dumps(manifest | {"layers": [described(gzip.compress(tar, 1), "image.rootfs.diff.tar.gzip")]}).encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = manifest if "/manifests/" in self.path else blobs.get(self.path.rpartition("/")[2], b"{}")
        self.send_response(200 if self.path == "/v2/" or self.path.startswith("/v2/tiny/") else 404)
        self.send_header("Content-Type", KIND)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Docker-Content-Digest", "sha256:" + hashlib.sha256(body).hexdigest())
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
