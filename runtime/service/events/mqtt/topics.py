"""Valid MQTT topics for any rig or zone name."""

import hashlib
import re
from urllib.parse import quote

MAX_TOPIC_BYTES = 65_535
MAX_TOPIC_LEVEL_LENGTH = 1000

# Wildcards, and the code points that MQTT 5 section 1.5.4 lets a broker reject: control
# characters, surrogates and noncharacters.
_INVALID_CHARACTERS = "+#\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef" + "".join(
    chr(plane << 16 | offset) for plane in range(17) for offset in (0xFFFE, 0xFFFF)
)


def escape_topic_level(name: str) -> str:
    """Return `name` as one valid topic level. Distinct names give distinct levels."""
    level = re.sub(
        f"[%/{_INVALID_CHARACTERS}]",
        lambda match: quote(match[0], safe="", errors="surrogatepass"),
        name,
    )
    if len(level) > MAX_TOPIC_LEVEL_LENGTH:
        return f"{level[:MAX_TOPIC_LEVEL_LENGTH]}~{hashlib.sha256(level.encode()).hexdigest()}"
    return level


def is_valid_topic(topic: str) -> bool:
    has_invalid_character = re.search(f"[{_INVALID_CHARACTERS}]", topic)
    return not has_invalid_character and len(topic.encode()) <= MAX_TOPIC_BYTES


def make_default_event_topic(rig_name: str) -> str:
    # Existing subscribers depend on this form, in which distinct names can collide.
    topic = f"duskfuse/{re.sub('[+#]', '_', rig_name)}/events"
    return topic if is_valid_topic(topic) else f"duskfuse/{escape_topic_level(rig_name)}/events"
