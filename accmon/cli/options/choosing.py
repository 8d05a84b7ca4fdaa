"""Which GPUs `free` and `run` choose, and how long they wait."""

from accmon.cli.options.base import Option, flag, positive

OPTIONS = {
    "--gpus": Option("choose this many free GPUs, and give the command just those", "N", positive),
    "--memory": Option("take any GPU with this much to spare, such as 40G", "SIZE"),
    "--wait": flag("wait until there are enough"),
    "--timeout": Option("give up waiting after 90s, 15m, 2h or 7d", "DURATION"),
}
CHOOSING = " ".join(OPTIONS)
