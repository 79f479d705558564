"""Speculative decoding: a drafter proposes the next tokens, and the target model verifies them all in one step."""
