<!-- The user that Grafana queries as. Whoever can edit a panel can send it any SQL. -->
<clickhouse>
    <profiles>
        <reader>
            <!-- 2 refuses writes, and lets Grafana set its own time limit. -->
            <readonly>2</readonly>
            <max_execution_time>60</max_execution_time>
        </reader>
    </profiles>
    <users>
        <reader>
            <password from_env="CLICKHOUSE_READER_PASSWORD"/>
            <profile>reader</profile>
            <networks>
                <ip>::/0</ip>
            </networks>
            <grants>
                <query>GRANT SELECT ON laterank.*</query>
            </grants>
        </reader>
    </users>
</clickhouse>
