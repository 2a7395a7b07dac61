"""The plugins' tests use the main suite's stand-ins and guards. `plugins/check` runs them."""

import os

from tests.conftest import home, pytest_collection_finish, same, way
from tests.serving.conftest import forget_servers, gguf, installed, llama, strict

__all__ = ["forget_servers", "gguf", "home", "installed", "llama", "pytest_collection_finish", "same", "strict", "way"]

# LiteLLM would fetch its price list as it is imported.
os.environ |= {"LITELLM_OFFLINE_MODE": "true", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
