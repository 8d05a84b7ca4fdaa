"""The name that a command line gives its job."""

import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accmon.system.command_lines import unwrapped
from accmon.system.job_names import job_name, server_of

WRAPPERS = [
    "uv run",
    "uv --directory exp run --with numpy -p 3.12 --no-sync --",
    "timeout -k 10 --signal=INT 2h",
    "/usr/bin/env -u HOME A=1 B=x.py",
    "nice -n 19",
    "nice -5",
    "/opt/conda/bin/python /opt/conda/bin/conda run --no-capture-output -n ml",
    "micromamba run -p /envs/ml",
    "poetry run",
    "pixi run -e cuda",
    "taskset -c 0-7",
    "numactl -N 0 --membind=0",
    "stdbuf -oL",
    "time -v",
    "nohup",
    "xvfb-run -a -s '-screen 0 640x480x24'",
    "apptainer exec --nv -B /data torch.sif",
]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(WRAPPERS), max_size=4))
def test_wrappers_in_any_order_are_passed_over(wrappers):
    command = ["python", "-u", "exp/train.py", "-n", "3", "run", "A=1"]
    words = shlex.split(" ".join(wrappers)) + command
    assert unwrapped(words) == command
    assert job_name(words) == "train.py"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("uv run train.py --lr 3", "train.py"),
        ("uv run -m exp.train", "exp.train"),
        ("timeout 1h torchrun --nproc-per-node 2 train.py", "torchrun train.py"),
        ("flock /tmp/lock -c 'python a.py --lr 3'", "a.py"),
        ("nice ./simulate in.py", "simulate"),
        ("bash -lc 'cd exp && source env.sh; A=1 uv run a.py 2>&1 | tee log'", "a.py"),
        ("bash -c 'conda activate ml\npython a.py --note \"x; y\" &> log'", "a.py"),
        ("bash -c 'conda run -n ml python a.py'", "a.py"),
        # No one command does the work.
        ("bash -c 'python a.py && python b.py'", "bash"),
        ("bash -c 'for i in 1 2; do python a.py; done'", "bash"),
        ("sh -c 'exec \"$@\"' - python a.py", "sh"),
        ("sh -c 'python \"a.py'", "sh"),
        ("bash job.sh -c config", "job.sh"),
        ("uv sync --extra gpu", "uv"),
        ("conda run -n ml", "conda"),
        ("env", "env"),
        ("python timeout.py 5 a.py", "timeout.py"),
        ("", ""),
    ],
)
def test_a_command_is_named_by_what_does_the_work(command, name):
    assert job_name(shlex.split(command)) == name


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("uv run vllm serve Qwen/Qwen3-8B --port 1", "vllm Qwen3-8B"),
        ("vllm serve /hub/models--Qwen--Qwen3-8B/snapshots/9c925d64/", "vllm Qwen3-8B"),
        ("python -m sglang.launch_server --model-path=/m/a --served-model-name b", "sglang b"),
        ("llama-server -m /m/big-Q4_K_M-00001-of-00003.gguf -ngl 99", "llama-server big-Q4_K_M"),
        ("llama-server -hf ggml-org/gemma-3-GGUF:Q8_0", "llama-server gemma-3-GGUF:Q8_0"),
        ("llama-server -m a.gguf -a chat,gpt-4", "llama-server chat"),
        ("llama-server -mu https://example.org/a.gguf?download=true", "llama-server a"),
        ("llama-server --models-dir /m", "llama-server"),
        ("python -m llama_cpp.server --model /m/a.gguf", "llama_cpp a"),
        ("python -m llama_cpp.server --config_file a.json", "llama_cpp"),
        ("python /bin/trtllm-serve org/chat --port 1", "trtllm-serve chat"),
        ("trtllm-serve serve org/chat", "trtllm-serve chat"),
        ("trtllm-serve --port 1 --backend pytorch org/chat", "trtllm-serve chat"),
        ("trtllm-serve disaggregated -c a.yaml", "trtllm-serve"),
        ("lmdeploy serve api_server org/chat", "lmdeploy chat"),
        ("ollama serve", "ollama"),
        ("python /bin/trl vllm-serve --model org/chat", "trl chat"),
        ("python -m trl.scripts.vllm_serve --model org/chat", "trl chat"),
    ],
)
def test_a_server_is_named_with_its_model(command, name):
    words = shlex.split(command)
    assert job_name(words) == name
    assert server_of(unwrapped(words)) == name.split()[0]


@pytest.mark.parametrize(
    "command",
    [
        "vllm bench throughput --model a",
        "vllm run-batch -i in.jsonl",
        "python -m vllm.entrypoints.openai.run_batch",
        "python -m sglang.bench_one_batch",
        "python vllm.py serve a",
        "llama-cli -m a.gguf",
        "python /bin/trl sft --model_name_or_path org/chat",
    ],
)
def test_an_engine_that_works_through_a_fixed_input_is_no_server(command):
    assert server_of(shlex.split(command)) is None


PARTS = ["uv", "run", "env", "timeout", "sh", "-c", "-n", "--", "A=1", "", " ", "'", ";", "vllm"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PARTS) | st.text(max_size=8), max_size=8))
def test_any_words_have_a_name(words):
    assert bool(unwrapped(words)) == bool(words)
    assert isinstance(job_name(words), str)
