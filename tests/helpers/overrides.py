def override(module, change):
    """Makes `module` an instance of a subclass whose `__call__` passes the result through `change`."""

    class Overridden(type(module)):
        def __call__(self, *arguments, **options):
            return change(super().__call__(*arguments, **options))

    module.__class__ = Overridden
