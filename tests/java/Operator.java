import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.common.acl.AccessControlEntry;
import org.apache.kafka.common.acl.AclBinding;
import org.apache.kafka.common.acl.AclOperation;
import org.apache.kafka.common.acl.AclPermissionType;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.TransactionalIdNotFoundException;
import org.apache.kafka.common.errors.UnknownTopicOrPartitionException;
import org.apache.kafka.common.resource.PatternType;
import org.apache.kafka.common.resource.ResourcePattern;
import org.apache.kafka.common.resource.ResourceType;
import org.apache.kafka.common.utils.SecurityUtils;

/**
 * Administers a broker, with one line of output for each line of input. Kafka's own tools would
 * cost a JVM for each request. A change is answered once the broker shows it.
 *
 * <pre>
 * create TOPIC PARTITIONS BROKER,BROKER NAME=VALUE...
 * set TOPIC NAME=VALUE
 * get TOPIC NAME
 * allow USER RESOURCE NAME OPERATION...    (a NAME that ends in * is a prefix)
 * transactions PREFIX
 * </pre>
 */
public final class Operator {
    private final Admin admin;

    private Operator(Admin admin) {
        this.admin = admin;
    }

    public static void main(String[] arguments) throws Exception {
        try (Admin admin = Admin.create(Map.<String, Object>of("bootstrap.servers", arguments[0]))) {
            var operator = new Operator(admin);
            var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
            for (String line = input.readLine(); line != null; line = input.readLine()) {
                System.out.println(operator.answer(List.of(line.trim().split(" +"))));
            }
        }
    }

    private String answer(List<String> words) throws Exception {
        String subject = words.get(1);
        List<String> rest = words.subList(2, words.size());
        switch (words.get(0)) {
            case "create" -> create(subject, rest);
            case "set" -> set(subject, rest.get(0).split("=", 2));
            case "allow" -> allow(subject, rest);
            case "get" -> {
                return get(subject, rest.get(0));
            }
            case "transactions" -> {
                return orNone(() -> transactions(subject));
            }
            default -> throw new IllegalArgumentException(words.get(0));
        }
        return "done";
    }

    private void create(String topic, List<String> words) throws Exception {
        List<Integer> brokers = Arrays.stream(words.get(1).split(",")).map(Integer::valueOf).toList();
        Map<Integer, List<Integer>> replicas = new HashMap<>();
        for (int partition = 0; partition < Integer.parseInt(words.get(0)); partition++) {
            replicas.put(partition, brokers);
        }
        Map<String, String> settings = new HashMap<>();
        for (String setting : words.subList(2, words.size())) {
            settings.put(setting.split("=")[0], setting.split("=")[1]);
        }
        admin.createTopics(List.of(new NewTopic(topic, replicas).configs(settings))).all().get();
        await(() -> !get(topic, "cleanup.policy").equals("none"));
    }

    private void set(String topic, String[] setting) throws Exception {
        var change = new AlterConfigOp(new ConfigEntry(setting[0], setting[1]), AlterConfigOp.OpType.SET);
        var resource = new ConfigResource(ConfigResource.Type.TOPIC, topic);
        admin.incrementalAlterConfigs(Map.of(resource, List.of(change))).all().get();
        await(() -> get(topic, setting[0]).startsWith(setting[1]));
    }

    private String get(String topic, String name) throws Exception {
        var resource = new ConfigResource(ConfigResource.Type.TOPIC, topic);
        return orNone(() -> {
            ConfigEntry entry = admin.describeConfigs(List.of(resource)).all().get().get(resource).get(name);
            boolean isOwn = entry.source() == ConfigEntry.ConfigSource.DYNAMIC_TOPIC_CONFIG;
            return entry.value() + (isOwn ? "" : " inherited");
        });
    }

    /** Each ID's state, and the partitions of its open transaction. */
    private String transactions(String prefix) throws Exception {
        List<String> ids = admin.listTransactions().all().get().stream()
                .map(listed -> listed.transactionalId()).filter(id -> id.startsWith(prefix)).toList();
        List<String> states = admin.describeTransactions(ids).all().get().values().stream()
                .map(found -> found.state() + found.topicPartitions().toString()).toList();
        return states.isEmpty() ? "none" : String.join(";", states);
    }

    private void allow(String user, List<String> words) throws Exception {
        ResourceType type = SecurityUtils.resourceType(words.get(0));
        String name = words.get(1);
        var pattern = new ResourcePattern(
                type, name.replace("*", ""), name.endsWith("*") ? PatternType.PREFIXED : PatternType.LITERAL);
        List<AclBinding> bindings = new ArrayList<>();
        for (String word : words.subList(2, words.size())) {
            AclOperation operation = SecurityUtils.operation(word);
            var entry = new AccessControlEntry("User:" + user, "*", operation, AclPermissionType.ALLOW);
            bindings.add(new AclBinding(pattern, entry));
        }
        admin.createAcls(bindings).all().get();
        for (AclBinding binding : bindings) {
            await(() -> !admin.describeAcls(binding.toFilter()).values().get().isEmpty());
        }
    }

    private static String orNone(Callable<String> question) throws Exception {
        try {
            return question.call();
        } catch (ExecutionException error) {
            if (error.getCause() instanceof UnknownTopicOrPartitionException
                    || error.getCause() instanceof TransactionalIdNotFoundException) {
                return "none";
            }
            throw error;
        }
    }

    private static void await(Callable<Boolean> condition) throws Exception {
        while (!condition.call()) {
            Thread.sleep(10);
        }
    }
}
