"""Where `make agents` puts the real agents, and how Codex is pointed at a mock."""

import sys
from pathlib import Path

INSTALLED = Path(sys.prefix, "agents").resolve()
PROVIDER = 'model_providers.mock={name="mock",base_url="{url}/v1",env_key="OPENAI_API_KEY",wire_api="responses"}'
