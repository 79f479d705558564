"""What the tests share: small models, independent references and stand-ins."""
