"""Ollama's store, written by hand."""

import hashlib
import json

KIND = "application/vnd.ollama.image."
CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"


def add_blob(root, content):
    data = (
        content
        if isinstance(content, bytes)
        else (content if isinstance(content, str) else json.dumps(content)).encode()
    )
    digest = hashlib.sha256(data).hexdigest()
    (root / "blobs").mkdir(parents=True, exist_ok=True)
    (root / "blobs" / f"sha256-{digest}").write_bytes(data)
    return f"sha256:{digest}"


def manifest_of(root, weights=None, config=None, **layers):
    layers = ({"model": weights.read_bytes()} if weights else {}) | layers
    return {
        "schemaVersion": 2,
        "config": {"digest": add_blob(root, config or {"model_format": "gguf"})},
        "layers": [{"mediaType": KIND + kind, "digest": add_blob(root, each)} for kind, each in layers.items()],
    }


def publish(root, place, manifest, layout="manifests/registry.ollama.ai"):
    path = root / layout / place
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(manifest if isinstance(manifest, str) else json.dumps(manifest))
    return path


def state_of(root):
    return {path: path.stat().st_mtime_ns for path in root.rglob("*")}
