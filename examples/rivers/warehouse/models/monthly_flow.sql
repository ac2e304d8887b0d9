select river, substr(day, 1, 7) as month, {{ rounded('avg(flow)') }} as flow
from {{ source('gauges', 'readings') }}
join {{ source('gauges', 'stations') }} using (station)
group by all
