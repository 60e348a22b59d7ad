"""Makes the API pages show what `help` shows."""

import inspect

import griffe


class AsInHelp(griffe.Extension):
    def on_function_instance(self, *, node, func, **_):
        # griffe looks through decorators, and so misses the text of shared arguments.
        if func.docstring and inspect.ismodule(node.parent.obj):
            func.docstring.value = inspect.getdoc(getattr(node.parent.obj, node.name))
        for parameter in func.parameters:
            if "ndarray" in str(parameter.annotation):
                parameter.annotation = "ArrayLike"

    def on_class_members(self, *, node, cls, **_):
        # A class attribute would get the docstring of its value's type, and a named tuple's
        # constructor names a module that does not exist.
        for name, member in list(cls.members.items()):
            if name == "__new__" or (not member.is_alias and member.is_attribute):
                del cls.members[name]
        if hasattr(node.obj, "_declared") and "__init__" not in vars(node.obj):
            given = inspect.signature(node.obj).parameters.values()
            parameters = griffe.Parameters(griffe.Parameter("self"), *map(_parameter, given))
            cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))


def _parameter(given):
    default = None if given.default is given.empty else repr(given.default)
    return griffe.Parameter(
        given.name, kind=griffe.ParameterKind[given.kind.name.lower()], default=default
    )
