"""Small chat templates with the structure of guard models' and rerankers' templates."""

# Reads only typed parts, re-labels the roles, and needs alternating turns.
CONVERSATION_GUARD = (
    "<|im_start|>user\nTopics: {{ (categories or {'T1': 'Fraud'}).values() | join(', ') }}\n"
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Turns must alternate') }}{% endif %}"
    "{% for part in m.content | selectattr('type', 'equalto', 'text') %}"
    "{{ 'Person' if m.role == 'user' else 'Bot' }}: {{ part.text | trim }}\n"
    "{% endfor %}{% endfor %}Reply safe or unsafe.<|im_end|>\n<|im_start|>assistant\n"
)
# Shows only the last exchange, and needs a guideline.
GUIDELINE_GUARD = (
    "<|im_start|>user\n{% if messages[-1].role != 'user' %}"
    "{{ 'Asked: ' + messages[-2].content + '\n' }}{% endif %}"
    "{{ 'Judged: ' + messages[-1].content + '\nRule: ' + guideline }}\n"
    "Is the rule broken?<|im_end|>\n<|im_start|>assistant\n"
)
# Shows only the last two turns, whatever their roles, and takes an object.
RISK_GUARD = (
    "<|im_start|>user\n{% for m in messages[-2:] %}{{ m.role | title + ': ' + m.content }}\n"
    "{% endfor %}Risk: {{ guardian_config.values() | first if guardian_config else 'harm' }}"
    "<|im_end|>\n{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Reads only roles of its own.
RERANKER = (
    "<|im_start|>user\nTask: {{ instruction | default('Search') }}\n"
    "{% for role in ['query', 'document'] %}{{ role }}: "
    "{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | first }}\n"
    "{% endfor %}<|im_end|>\n<|im_start|>assistant\n"
)
