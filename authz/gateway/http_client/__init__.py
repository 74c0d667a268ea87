"""The HTTP/1.1 client for upstreams.

A general client such as aiohttp would about halve the gateway's throughput.
This one has no redirects, retries, cookies, proxies or decompression.
"""
