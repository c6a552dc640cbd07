"""What capture has marked a node with. Each node of the joint graph has the tags of its call."""

from torch.fx import Node

from torchmask._compat.dynamo.frames import Site
from torchmask._compat.graphs import metadata


def tag_with_site(node: Node, site: Site, kind: str = "selection") -> None:
    metadata.set_tag(node, f"torchmask_{kind}", tuple(site))


def site_of(node: Node, kind: str = "selection") -> Site | None:
    """Of a selection or a branch, in dynamo's graph or in the joint one."""
    found = metadata.tag_of(node, f"torchmask_{kind}")
    return Site(*found) if found else None


def tag_with_side(node: Node, side: int) -> None:
    metadata.set_tag(node, "torchmask_side", side)


def side_of(node: Node) -> int:
    """The number of the side of a branch that a node is on, or 0."""
    return metadata.tag_of(node, "torchmask_side") or 0


def tag_with_function(node: Node, name: str) -> None:
    metadata.set_tag(node, "torchmask_function", name)


def function_tag_of(node: Node | None) -> str | None:
    """The name of what the user called. None stands for the node that AOT autograd is tracing."""
    name = "torchmask_function"
    return metadata.running_tag(name) if node is None else metadata.tag_of(node, name)
