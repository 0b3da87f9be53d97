import json

RIG_TOML = """name = "gate"
[zones.drive]
polygon = [[100, 0], [220, 0], [220, 192], [100, 192]]
classes = ["Person"]
[zones.roof]
polygon = [[0, 0], [320, 0], [320, 20]]
classes = "person"
"""


def read_events(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
