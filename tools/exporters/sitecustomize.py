"""End the process at any use of the network. Python imports this first, given `PYTHONPATH`."""

import os
import sys


def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        # The exporters would swallow an exception.
        print(f"These tests are offline, but there was a {event}{arguments}", file=sys.__stderr__)
        os._exit(70)


sys.addaudithook(refuse_network)
