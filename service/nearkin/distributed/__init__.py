"""Running a build's chunks, and hosting a gallery's shards, on a Ray cluster.

This package is imported only when a cluster is requested. A build uses `RayWorkerPool`, and an open gallery
uses `RayHost`.
"""
