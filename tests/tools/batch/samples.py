import json


def request_line(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": f"Café {custom_id} is", "max_tokens": 2, "temperature": 0}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def read_results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
