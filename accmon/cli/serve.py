"""`accmon serve`."""

import threading
from argparse import Namespace
from contextlib import closing

from accmon.cli.console import StopRequest, complain
from accmon.cli.sources import filters_of, open_source
from accmon.errors import Failure


def serve(options: Namespace) -> int:
    host, port = options.listen
    shown = f"[{host}]" if ":" in host else host
    with closing(open_source(options)) as source:
        # Imported only now, so that the collector starts meanwhile and is forked without it.
        from prometheus_client import CollectorRegistry, make_wsgi_app

        from accmon.output.http_server import HttpServer
        from accmon.output.prometheus import Exporter

        stop = StopRequest()
        stop.also = source.interrupt
        exporter, registry = Exporter(source, filters_of(options)), CollectorRegistry()
        registry.register(exporter)
        try:
            server = HttpServer(host, port, make_wsgi_app(registry))
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or "that is no host name"
            raise Failure(
                f"cannot listen on {shown}:{port}: {cause}. Give --listen another."
            ) from None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        complain(f"serving http://{shown}:{server.server_port}/metrics, with no authentication")
        if exporter.withholds_jobs() and not options.demo:
            complain(
                "/proc is mounted with hidepid, so no job or user is served. "
                "--user names those whose jobs anybody may see."
            )
        while not stop.made:
            exporter.update(1.0)
    return 0
