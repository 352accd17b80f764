"""Recording of HTTP exchanges to a file with secrets redacted, and their replay."""
