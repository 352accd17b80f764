"""The Http service, backed by libcurl or an httpx transport."""
