{% macro rounded(number) %}round({{ number }}, 1){% endmacro %}
