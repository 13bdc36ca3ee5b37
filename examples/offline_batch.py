"""Answers a batch of questions in this process, with no server. A model may be named as the argument."""

import sys

import shoal

llm = shoal.LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
questions = [f"What is the capital of {country}?" for country in ("France", "Japan", "Kenya")]
answers = llm.chat([[{"role": "user", "content": question}] for question in questions], temperature=0, max_tokens=40)
for question, answer in zip(questions, answers, strict=True):
    print(question, answer.text)
