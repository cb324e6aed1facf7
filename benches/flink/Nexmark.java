import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Instant;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.annotation.DataTypeHint;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.functions.ScalarFunction;

/**
 * Runs one query twice, exactly once, and prints the seconds from the second run's first event to its end.
 * Arguments: the query's number, the broker, the input, the output, a directory, and any settings as NAME=VALUE.
 */
public final class Nexmark {
    private static final AtomicLong STARTED = new AtomicLong();

    private Nexmark() {}

    /** Passes a timestamp on, and notes when it first does. */
    public static final class Noted extends ScalarFunction {
        private static final long serialVersionUID = 1;

        public @DataTypeHint("TIMESTAMP_LTZ(3)") Instant eval(@DataTypeHint("TIMESTAMP_LTZ(3)") Instant time) {
            if (STARTED.get() == 0) {
                STARTED.set(System.nanoTime());
            }
            return time;
        }
    }

    public static void main(String[] arguments) throws Exception {
        run(arguments, arguments[3] + "-warm-up");
        System.out.println(run(arguments, arguments[3]));
        System.exit(0);
    }

    private static double run(String[] arguments, String output) throws Exception {
        Configuration settings = new Configuration();
        for (String address : new String[] {"rest.bind-address", "rest.address", "jobmanager.bind-host",
            "jobmanager.rpc.address", "taskmanager.bind-host", "taskmanager.host"}) {
            settings.setString(address, "127.0.0.1");
        }
        settings.setString("rest.bind-port", "0");
        settings.setString("parallelism.default", "2");
        settings.setString("restart-strategy.type", "none");
        settings.setString("pipeline.object-reuse", "true");
        settings.setString("state.backend.type", "hashmap");
        settings.setString("execution.checkpointing.interval", "10 s");
        settings.setString("execution.checkpointing.mode", "EXACTLY_ONCE");
        settings.setString("execution.checkpointing.dir", Path.of(arguments[4]).toUri().toString());
        settings.setString("table.local-time-zone", "UTC");
        settings.setString("table.exec.mini-batch.enabled", "true");
        settings.setString("table.exec.mini-batch.allow-latency", "2 s");
        settings.setString("table.exec.mini-batch.size", "50000");
        for (int place = 5; place < arguments.length; place++) {
            settings.setString(arguments[place].split("=")[0], arguments[place].split("=")[1]);
        }
        TableEnvironment tables = TableEnvironment.create(settings);
        tables.createTemporarySystemFunction("noted", Noted.class);

        String kafka = "'properties.bootstrap.servers' = '" + arguments[1] + "'";
        String sink = kafka + ", 'topic' = '" + output + "', 'sink.delivery-guarantee' = 'exactly-once', "
            + "'sink.transactional-id-prefix' = '" + output + "', 'properties.transaction.timeout.ms' = '600000', "
            + "'properties.batch.size' = '262144', 'properties.linger.ms' = '20'";
        String script = Files.readString(Path.of("benches/flink/nexmark.sql"))
            .replace("$SOURCE", kafka + ", 'topic' = '" + arguments[2] + "'")
            .replace("$APPEND", sink + ", 'connector' = 'kafka', 'format' = 'json'")
            .replace("$UPSERT", sink + ", 'connector' = 'upsert-kafka', 'key.format' = 'json', 'value.format' = 'json', "
                + "'sink.buffer-flush.max-rows' = '50000', 'sink.buffer-flush.interval' = '500 ms'");
        STARTED.set(0);
        for (String part : script.split("\n-- q")) {
            if (part.startsWith("--") || part.startsWith(arguments[0] + "\n")) {
                for (String statement : part.substring(part.indexOf('\n')).trim().split(";")) {
                    tables.executeSql(statement).await();
                }
            }
        }
        return (System.nanoTime() - STARTED.get()) / 1e9;
    }
}
