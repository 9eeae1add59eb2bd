"""Files in a folder or in an S3 bucket, behind the part of `pathlib` that both can give. See `docs/storage.md`."""
