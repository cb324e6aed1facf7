import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses topics as managed services do. A word in the topic's name picks the rule. */
public final class Policy implements CreateTopicPolicy {
    @Override
    public void validate(RequestMetadata request) {
        String topic = request.topic();
        Map<String, String> settings = request.configs();
        long segment = Long.parseLong(settings.getOrDefault("segment.bytes", "1073741824"));
        if (topic.contains("large-segments") && segment < 50 << 20) {
            throw new PolicyViolationException("segment.bytes must be at least 52428800");
        }
        if (topic.contains("fixed-segments")
                && settings.keySet().stream().anyMatch(name -> name.startsWith("segment."))) {
            throw new PolicyViolationException("segments cannot be configured");
        }
        if (topic.contains("finite") && "-1".equals(settings.get("retention.ms"))) {
            throw new PolicyViolationException("retention must be finite");
        }
        if (topic.contains("forbidden")) {
            throw new PolicyViolationException("ask the platform team");
        }
    }

    @Override
    public void configure(Map<String, ?> settings) {}

    @Override
    public void close() {}
}
