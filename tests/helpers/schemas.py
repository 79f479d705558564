"""Random JSON schemas, each with a value that is meant to fit it, and chains of references."""

KEYS = ["a", "b", "item", "kind", "filename", "-A", "two words", "名", "/etc", "x1"]
SCALARS = [
    "",
    " ",
    "7",
    "4711",
    "1.5",
    "true",
    "null",
    "[1]",
    "{}",
    "a<b>\n",
    "x",
    0,
    7,
    -3,
    2**63 + 1,
    1.5,
    True,
    None,
]
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def chain(length, link):
    """Definitions of which each is `link` around a reference to the next."""
    definitions = {str(index): link({"$ref": f"#/$defs/{index + 1}"}) for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): {}}}


class RandomSchemas:
    def __init__(self, rng, for_grammar=False):
        """With `for_grammar`, only keywords that llguidance takes are used."""
        self.rng, self.for_grammar, self.definitions = rng, for_grammar, {}

    def whole(self):
        """The value is an object."""
        schema, value = self.object(2)
        return schema | {"$defs": self.definitions}, value

    def any(self, depth):
        rng = self.rng
        schema, value = rng.choice([self.scalar, self.scalar, self.array, self.object][: 4 if depth else 2])(depth - 1)
        match rng.randrange(10):
            case 0:
                self.definitions[name := f"d{len(self.definitions)}"] = schema
                return {"$ref": f"#/$defs/{name}"}, value
            case 1 | 2:
                return {rng.choice(["anyOf", "oneOf"]): rng.sample([schema, self.any(0)[0]], 2)}, value
            case 3:
                return {"allOf": [{"type": [*TYPES.values(), "array", "object"]}, schema]}, value
            case 4:
                return {"enum": [value, rng.choice(SCALARS)]}, value
        return schema, value

    def scalar(self, _):
        value = self.rng.choice(SCALARS)
        schemas = [{"type": TYPES[type(value)]}, {"const": value}, {"type": [TYPES[type(value)], "null"]}]
        if isinstance(value, str):
            schemas.append({"type": "string", "maxLength": len(value) + 1, "pattern": r"^(\D*|\S+)$"})
        elif type(value) is int:
            schemas.append({"type": "integer", "minimum": value - 2, "maximum": value + 9})
        if not self.for_grammar:
            schemas.append({"not": {"type": "integer" if isinstance(value, str) else "string"}})
        return self.rng.choice(schemas), value

    def array(self, depth):
        pairs = [self.any(depth) for _ in range(self.rng.randrange(3))]
        schemas, values = [schema for schema, _ in pairs], [value for _, value in pairs]
        rules = [{"prefixItems": schemas, "items": False}, {"items": {"anyOf": schemas}}] if pairs else [{}]
        if pairs and not self.for_grammar:
            rules.append({"prefixItems": schemas[:-1] or [True], "contains": schemas[-1]})
            rules.append({"prefixItems": schemas[:1], "unevaluatedItems": schemas[-1]})
        return {"type": "array", "maxItems": 3} | self.rng.choice(rules), values

    def object(self, depth):
        rng = self.rng
        pairs = {key: self.any(depth) for key in rng.sample(KEYS, rng.randrange(1, 4))}
        named, value = ({key: pair[side] for key, pair in pairs.items()} for side in (0, 1))
        schema = {"type": "object", "properties": named, "required": list(named), "additionalProperties": False}
        last = list(named)[-1]
        rest = {"type": "object", "properties": {k: v for k, v in named.items() if k != last}, "required": list(named)}
        other = schema | {"properties": named | {last: self.any(0)[0]}}
        first, second = (
            each | {"properties": {"tag": {"const": tag}} | each["properties"]}
            for tag, each in ((1, schema), (2, other))
        )
        match rng.randrange(5 if self.for_grammar else 8):
            case 0:
                return rest | {"additionalProperties": named[last]}, value
            case 1:
                return rest | {"patternProperties": {f"^{last}$": named[last]}, "additionalProperties": False}, value
            case 2:
                return {"anyOf": [second, first]}, value | {"tag": 1}
            case 5:
                return {"if": {"properties": {"tag": {"const": 2}}}, "then": second, "else": first}, value | {"tag": 1}
            case 6:
                return rest | {"unevaluatedProperties": named[last]}, value
            case 7:
                return {"type": "object", "required": list(named), "dependentSchemas": {last: schema}}, value
        return schema, value
