"""Every use of private torch API, so that a new release has one place to break.

runtime/ is about tensors and the dispatcher, dynamo/ about the tracer, graphs/ about what follows
it, and frontends/ about export and the like. The files here deal with a torch that has changed.
"""
