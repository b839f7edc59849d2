"""Check the nesting depth of JSON without recursion."""


def is_deeper(value: object, levels: int) -> bool:
    """Whether `value` is nested more than `levels` deep. A flat object or array has one level."""
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(levels):
        if not containers:
            break
        containers = [
            child
            for node in containers
            for child in (node.values() if isinstance(node, dict) else node)
            if type(child) in (dict, list)
        ]
    return bool(containers)
