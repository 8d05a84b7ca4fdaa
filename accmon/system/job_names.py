"""The name of the job that a command line starts, and whether that is an inference server."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise

from accmon.system.command_lines import arguments_of, program_of, unwrapped, value_of

LAUNCHERS = frozenset(
    {
        *("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate"),
        *("deepspeed", "deepspeed.launcher.launch", "horovodrun", "paddle.distributed.launch"),
        *("mpirun", "mpiexec", "mpiexec.hydra", "orterun", "orted", "prterun", "prted"),
        "hydra_pmi_proxy",
    }
)
# An inference engine's program, or the package of its module.
_ENGINES = frozenset(
    {
        *("vllm", "sglang", "lmdeploy", "aphrodite", "trtllm-serve", "tritonserver"),
        *("text-generation-launcher", "llama-server", "llama_cpp", "ollama"),
    }
)
# With these as its subcommand, or in its module's name, an engine works through a fixed input.
_OFFLINE = r"^bench($|_)|run[-_]batch$|^lite$"
# These programs serve only under one of these subcommands or modules.
_SERVING_MODES = {
    "ollama": ("serve", "start", "runner"),
    "trl": ("vllm-serve", "scripts.vllm_serve"),
}
# What clients call the model comes first.
_MODEL_OPTIONS = (
    *("--served-model-name", "--served_model_name", "--alias", "--model_alias"),
    *("--model", "--model-path", "--model-id", "api_server", "serve"),
)
_LLAMA_MODEL_OPTIONS = (
    *("--alias", "-a", "--model", "-m", "--hf-repo", "-hf", "-hfr"),
    *("--model-url", "-mu", "--docker-repo", "-dr"),
)
_TRTLLM_SUBCOMMANDS = (
    *("serve", "embeddings", "mm_embedding_serve"),
    *("disaggregated", "disaggregated_mpi_worker"),
)
LLAMA_MODEL_VARIABLES = ("LLAMA_ARG_ALIAS", "LLAMA_ARG_MODEL", "LLAMA_ARG_HF_REPO")


def job_name(words: Sequence[str]) -> str:
    """Such as "train.py", "torchrun train.py" or "vllm chat-8b", also behind wrappers."""
    words = unwrapped(words)
    program, arguments = program_of(words), arguments_of(words)
    if engine := engine_of(program) or server_of(words):
        return f"{engine} {model_name(model_of(engine, arguments) or '')}".rstrip()
    script = next((os.path.basename(word) for word in arguments if word.endswith(".py")), None)
    if script and (program in LAUNCHERS or is_named_like_a_launcher(program)):
        return f"{program} {script}"
    return program


def is_named_like_a_launcher(program: str) -> bool:
    return program.endswith(".py") and "launch" in program


def engine_of(program: str) -> str | None:
    package = program.partition(".")[0]
    return package if package in _ENGINES and not program.endswith(".py") else None


def may_serve(program: str) -> bool:
    """A quick test before `server_of`, which reads the whole command line."""
    return bool(engine_of(program)) or program.partition(".")[0] in _SERVING_MODES


def server_of(words: Sequence[str]) -> str | None:
    """Its engine, if that waits for requests."""
    if not may_serve(program := program_of(words)):
        return None
    engine, _, module = program.partition(".")
    mode = module or next(iter(arguments_of(words)), "")
    if engine in _SERVING_MODES:
        return engine if mode in _SERVING_MODES[engine] else None
    return None if re.search(_OFFLINE, mode) else engine


def model_of(engine: str, arguments: Sequence[str]) -> str | None:
    """As it was typed: a name, a path or a URL."""
    if engine == "llama-server":
        return value_of(arguments, *_LLAMA_MODEL_OPTIONS)
    named = value_of(arguments, *_MODEL_OPTIONS)
    if named or engine != "trtllm-serve":
        return named
    # It takes the model anywhere among its options.
    pairs = pairwise(("", *arguments))
    operands = (word for before, word in pairs if "-" not in (before[:1], word[:1]))
    return next((word for word in operands if word not in _TRTLLM_SUBCOMMANDS), None)


def model_name(model: str) -> str:
    """Without its folder, a URL's query, further aliases, and the ending of a GGUF file."""
    # Hugging Face's cache names the folder of the weights by a hash.
    if cached := re.search("models--[^/]*?--([^/]+)/snapshots/[^/]+/?$", model):
        return cached[1]
    name = os.path.basename(re.split("[?,]", model)[0].rstrip("/"))
    return re.sub(r"(-[0-9]{5}-of-[0-9]{5})?\.gguf$", "", name)
