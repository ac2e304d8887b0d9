select station, count(*) as faults
from {{ source('gauges', 'faults') }}
group by all
